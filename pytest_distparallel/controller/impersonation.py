"""--dist-all: lets the controller collect a suite that expects to be started by torchrun."""

from __future__ import annotations

import importlib
from typing import Any

import pytest

from pytest_distparallel import devices
from pytest_distparallel.controller import detection
from pytest_distparallel.host.relay import LOOPBACK
from pytest_distparallel.settings import Settings
from pytest_distparallel.wire import rank_variables


def pose_as_first_rank(config: pytest.Config, settings: Settings) -> None:
    """Until the tests start, look like rank 0 of a world whose collectives do nothing."""
    detection.import_requirements(config, settings)
    import torch.distributed as dist

    size = settings.world_size
    if size is None:
        try:
            size = detection.select_device(config, settings, None).world_size
        except pytest.UsageError:
            # A conftest.py may yet describe the device. If not, the error comes again later.
            size = devices.CPU_WORLD_SIZE
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    variables = rank_variables.for_rank(0, size, 0, size, 0)
    for name, value in (variables | {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": "0"}).items():
        patch.setenv(name, value)
    initialise = dist.init_process_group

    def initialise_alone(*_arguments: Any, **_keywords: Any) -> None:
        # Importing this registers torch's fake backend.
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        initialise("fake", store=dist.HashStore(), rank=0, world_size=size)

    patch.setattr(dist, "init_process_group", initialise_alone)
