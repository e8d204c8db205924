"""How the ranks are divided among pipeline stages, replicas of the experts, and the experts."""

from __future__ import annotations

from dataclasses import dataclass

import pytest
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel.world import World


@dataclass(frozen=True)
class Meshes:
    """Each has one dimension, and passes through this rank."""

    pp: DeviceMesh
    dp: DeviceMesh
    """The ranks that hold the same experts."""
    ep: DeviceMesh
    """The ranks that exchange tokens, and between them hold each expert once."""
    batch: DeviceMesh
    """`dp` and `ep` together. Each has rows of its own, and the same dense weights."""


def make_meshes(world: World, *, pp: int = 1, dp: int = 1) -> Meshes:
    """The experts get the ranks that are left. Skips the test if the sizes do not fit."""
    __tracebackhide__ = True
    if world.size % (pp * dp):
        pytest.skip(f"this layout needs a multiple of {pp * dp} ranks")
    mesh = world.mesh(pp=pp, dp=dp, ep=-1)
    return Meshes(mesh["pp"], mesh["dp"], mesh["ep"], world.mesh(pp=pp, batch=-1)["batch"])
