"""Runs other harnesses' tests on our ranks.

Each of those harnesses runs a test's set-up in the pytest process, and launches workers for its
body. An adapter replaces only the launch, so everything else still runs where it did, and once.
"""

from __future__ import annotations

import os

import pytest

from pytest_distparallel.adopt import deepspeed, pytorch, spawn
from pytest_distparallel.adopt.collection import Leftovers
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.devices import FORK_SAFE_VARIABLES

_VARIABLES = Patch(
    Where.ADOPTION,
    "`PYTORCH_NVML_BASED_CUDA_CHECK`, if it is unset",
    "The harnesses ask for a device at import, which would rule out a fork",
)


def register(config: pytest.Config) -> None:
    for name, value in FORK_SAFE_VARIABLES.items():
        config.add_cleanup(_VARIABLES.set_item(os.environ, name, os.environ.get(name, value)))
    for plugin in (pytorch.PerTest(), pytorch.PerClass(), deepspeed.Adapter()):
        config.pluginmanager.register(plugin)
    config.pluginmanager.register(spawn.Adapter(config))
    config.pluginmanager.register(Leftovers(config), Leftovers.NAME)
