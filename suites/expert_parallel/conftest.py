from __future__ import annotations

import pytest
import torch

from pytest_distparallel import World


@pytest.fixture
def dtype(request: pytest.FixtureRequest, world: World) -> torch.dtype:
    """float32, unless the test names others by indirect parametrization."""
    name = getattr(request, "param", "float32")
    if name != "float32":
        world.require(name)
    return getattr(torch, name)


@pytest.fixture(params=[False, True], ids=["separate", "stacked"])
def stacked(request: pytest.FixtureRequest) -> bool:
    return request.param
