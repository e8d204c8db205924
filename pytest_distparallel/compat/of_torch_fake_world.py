"""torch's fake backend, with which one process passes for a whole world."""

from __future__ import annotations

import importlib
from typing import Any

import pytest


def make_default_groups_fake(config: pytest.Config, size: int) -> None:
    """Until pytest ends, `init_process_group` makes this rank 0 of a world that moves no data."""
    import torch.distributed as dist

    initialise = dist.init_process_group

    def initialise_alone(*_arguments: Any, **_keywords: Any) -> None:
        # Importing this registers the backend.
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        initialise("fake", store=dist.HashStore(), rank=0, world_size=size)

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(dist, "init_process_group", initialise_alone)
