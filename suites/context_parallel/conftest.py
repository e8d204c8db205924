from __future__ import annotations

from collections.abc import Callable

import pytest
from torch import Tensor
from torch.distributed import ProcessGroup

from pytest_distparallel import World
from pytest_distparallel.suites.context_parallel.ring import ring_attention
from pytest_distparallel.suites.context_parallel.ulysses import ulysses_attention


@pytest.fixture(params=["ulysses", "ring"])
def attention(request: pytest.FixtureRequest, world: World) -> Callable[..., Tensor]:
    if request.param == "ulysses":
        return ulysses_attention
    world.require("point_to_point")
    return ring_attention


@pytest.fixture(params=["contiguous", "zigzag"])
def zigzag(request: pytest.FixtureRequest) -> bool:
    return request.param == "zigzag"


@pytest.fixture
def group(world: World) -> ProcessGroup:
    """All ranks, as one context-parallel group."""
    return world.mesh(cp=-1).get_group()
