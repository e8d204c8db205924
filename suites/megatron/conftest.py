from __future__ import annotations

import pytest
import torch
from torch.distributed import ProcessGroup

from pytest_distparallel import World


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request: pytest.FixtureRequest, world: World) -> torch.dtype:
    if request.param != "float32":
        world.require(request.param)
    return getattr(torch, request.param)


@pytest.fixture
def group(world: World) -> ProcessGroup:
    """All ranks, as one tensor-parallel group."""
    return world.mesh(tp=-1).get_group()
