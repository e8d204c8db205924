"""How the ranks are divided among data, tensor and pipeline parallelism."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

import pytest
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel.world import World

REST = -1


@dataclass(frozen=True)
class Layout:
    """One size may be REST, which stands for whatever the others leave of the world."""

    dp: int = 1
    tp: int = 1
    pp: int = 1

    def __str__(self) -> str:
        """ "2x1x4", or "dp-tp2" while a size is open."""
        if REST not in astuple(self):
            return "x".join(map(str, astuple(self)))
        sizes = zip(("dp", "tp", "pp"), astuple(self), strict=True)
        return "-".join(name if n == REST else f"{name}{n}" for name, n in sizes if n != 1)

    @property
    def ranks(self) -> int:
        return abs(math.prod(astuple(self)))

    def filling(self, ranks: int) -> Layout | None:
        """With the open size chosen; None if no choice uses exactly that many ranks."""
        filled = Layout(*(ranks // self.ranks if n == REST else n for n in astuple(self)))
        return filled if filled.ranks == ranks else None

    def on(self, world: World) -> Layout:
        """Filled to the world's size. Skips the test if it does not fit."""
        __tracebackhide__ = True
        if (filled := self.filling(world.size)) is None:
            pytest.skip(f"{self} needs a multiple of {self.ranks} ranks")
        return filled

    def mesh(self, world: World) -> DeviceMesh:
        """Tensor parallelism communicates most, so it gets neighbouring ranks."""
        return world.mesh(pp=self.pp, dp=self.dp, tp=self.tp)


def all_layouts(ranks: int) -> list[Layout]:
    sizes = [n for n in range(1, ranks + 1) if ranks % n == 0]
    pairs = [(tp, pp) for pp in sizes for tp in sizes if ranks % (tp * pp) == 0]
    return [Layout(ranks // (tp * pp), tp, pp) for tp, pp in pairs]
