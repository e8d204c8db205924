"""Reading a tensor's layout from its DTensor placements and from `shards=`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.sharded.layout import Axis, Fused, Reduced

Placements = Sequence[Placement | Fused]
Ranks = DeviceMesh | dist.ProcessGroup
Shards = Mapping[
    str, tuple[Ranks, Placements] | tuple[Ranks, Placements, Callable[[Tensor], Tensor]]
]
Lines = tuple[tuple[int, ...], ...]
"""For each dimension of a mesh, the ranks along it that include this one."""


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    restored_by: str | None


class Declarations:
    """The `shards=` of one call."""

    def __init__(self, shards: Shards | None) -> None:
        if not isinstance(shards, Mapping | None):
            raise CannotCompare('shards= must be a dict, as in {"*.up.*": (mesh, [Shard(0)])}')
        self._shards = dict(shards or {})
        self._lines: dict[int, Lines | None] = {}
        self.used: set[str] = set()
        for pattern, declaration in self._shards.items():
            _validate(pattern, declaration)
        self.patterns = frozenset(self._shards)
        self.restorers = {key: value[2] for key, value in self._shards.items() if len(value) == 3}

    def layout_of(self, tensor: Tensor, names: Iterable[str]) -> Layout | None:
        """None if this rank is outside the tensor's mesh. The first key that matches wins."""
        own: Lines | None = ()
        axes: tuple[Axis, ...] = ()
        if isinstance(tensor, DTensor):
            if (own := self._lines_of(tensor.device_mesh)) is None:
                return None
            axes = _axes(own, tensor.placements)
        matches = [key for name in names for key in self._shards if fnmatchcase(name, key)]
        if not matches:
            return Layout(axes, None)
        self.used.update(matches)
        pattern = matches[0]
        ranks, placements = self._shards[pattern][:2]
        if (lines := self._lines_of(ranks)) is None:
            raise CannotCompare(f"shards[{pattern!r}] names a mesh that this rank is not in")
        # Over the same ranks the declaration wins. Over others, as when FSDP2 wraps layers
        # sharded by hand, it describes what the DTensor adds up to.
        axes = tuple(axis for axis in axes if axis.ranks not in lines) + _axes(lines, placements)
        return Layout(axes, pattern if pattern in self.restorers else None)

    def _lines_of(self, ranks: Ranks) -> Lines | None:
        if id(ranks) not in self._lines:
            self._lines[id(ranks)] = _lines_through_this_rank(ranks)
        return self._lines[id(ranks)]


def _validate(pattern: object, declaration: Any) -> None:
    if not (
        isinstance(pattern, str)
        and isinstance(declaration, (tuple, list))
        and len(declaration) in (2, 3)
        and isinstance(declaration[0], (DeviceMesh, dist.ProcessGroup))
        and isinstance(declaration[1], (tuple, list))
        and all(isinstance(placement, (Placement, Fused)) for placement in declaration[1])
        and all(map(callable, declaration[2:]))
    ):
        raise CannotCompare(
            f"shards[{pattern!r}] is {declaration!r}: give a mesh or process group and a list "
            "of placements, as in (mesh, [Shard(0)])"
        )
    dimensions = declaration[0].ndim if isinstance(declaration[0], DeviceMesh) else 1
    if len(declaration[1]) != dimensions:
        raise CannotCompare(
            f"shards[{pattern!r}] has {len(declaration[1])} placements for a mesh of "
            f"{dimensions} dimensions: give one for each"
        )


def _lines_through_this_rank(ranks: Ranks) -> Lines | None:
    if not isinstance(ranks, DeviceMesh):
        return (tuple(dist.get_process_group_ranks(ranks)),)
    if (here := ranks.get_coordinate()) is None:
        return None
    grid: Any = ranks.mesh
    return tuple(
        tuple(grid[(*here[:dim], slice(None), *here[dim + 1 :])].tolist())
        for dim in range(ranks.ndim)
    )


def _axes(lines: Lines, placements: Sequence[Any]) -> tuple[Axis, ...]:
    """Mesh dimensions cut from first to last, so they are undone from last to first."""
    cut_last: list[Axis] = []
    axes: list[Axis] = []
    for index, (line, placement) in enumerate(zip(lines, placements, strict=True)):
        if isinstance(placement, Replicate) or len(line) == 1:
            continue
        if isinstance(placement, Partial):
            axes.append(Axis(line, _reduction(placement)))
        elif isinstance(placement, Fused):
            count = placement.sections
            sections = count if isinstance(count, int) else tuple(count)
            axes.append(Axis(line, Fused(placement.dim, sections)))
        else:
            # A strided shard is how FSDP2 says that it cut what tensor parallelism had left.
            stride = getattr(placement, "split_factor", 1)
            later = [getattr(other, "dim", None) for other in placements[index + 1 :]]
            if stride > 1 and placement.dim in later:
                cut_last.append(Axis(line, Fused(placement.dim, 1)))
            else:
                axes.append(Axis(line, Fused(placement.dim, stride)))
    return (*cut_last, *reversed(axes))


def _reduction(placement: Partial) -> Reduced:
    if hasattr(placement, "mask_buffer"):
        raise CannotCompare(
            "a sharded embedding's output has no value until it is reduced: "
            "pass tensor.redistribute(placements=[Replicate()])"
        )
    power = getattr(placement, "norm_type", None)
    return Reduced(placement.reduce_op, None if power is None else float(power))
