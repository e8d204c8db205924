from __future__ import annotations

import pytest
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel import World


@pytest.fixture
def mesh(world: World) -> DeviceMesh:
    """All ranks, as one tensor-parallel group."""
    return world.mesh(tp=-1)


@pytest.fixture
def dp(world: World) -> int:
    """The data-parallel size of a two-dimensional mesh: 2 where that leaves ranks to shard over."""
    return 2 if world.size > 2 and world.size % 2 == 0 else 1
