"""--dist-all: lets the controller collect a suite that expects to be started by torchrun."""

from __future__ import annotations

import importlib
import os
from typing import Any

import pytest

from pytest_distparallel import devices
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.controller import detection
from pytest_distparallel.controller.nodes import default_size
from pytest_distparallel.launch import rank_variables
from pytest_distparallel.options import Options
from pytest_distparallel.protocol.channel import LOOPBACK
from pytest_distparallel.rank import master_port

_FAKE_WORLD = Patch(
    Where.ADOPTION,
    "With `--dist-all`: `init_process_group` and torchrun's variables, in the pytest process",
    "To collect as rank 0 of a world that moves no data",
)


def pose_as_first_rank(config: pytest.Config, options: Options) -> None:
    """Until the tests start, look like rank 0 of a world whose collectives do nothing."""
    detection.import_requirements(config, options)
    size, nodes = options.world_size, options.nodes or 1
    if size is None:
        try:
            selection = detection.select_device(config, options, None)
            size = default_size(selection, nodes) if options.nodes else selection.world_size
        except pytest.UsageError:
            # A conftest.py may yet describe the device. If not, the error comes again later.
            size = nodes * max(devices.CPU_WORLD_SIZE // nodes, 1)
    variables = rank_variables.for_rank(0, size, 0, size // nodes, 0, nodes)
    for name, value in (variables | master_port.variables(LOOPBACK, 0)).items():
        config.add_cleanup(_FAKE_WORLD.set_item(os.environ, name, value))
    make_default_groups_fake(config, size)


def make_default_groups_fake(config: pytest.Config, size: int) -> None:
    """Until pytest ends, `init_process_group` makes this rank 0 of a world that moves no data."""
    import torch.distributed as dist

    initialise = dist.init_process_group

    def initialise_alone(*_arguments: Any, **_keywords: Any) -> None:
        # Importing this registers the backend.
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        initialise("fake", store=dist.HashStore(), rank=0, world_size=size)

    config.add_cleanup(_FAKE_WORLD.set(dist, "init_process_group", initialise_alone))
