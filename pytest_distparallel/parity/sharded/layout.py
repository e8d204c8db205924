"""Where each rank's piece lies in a whole tensor, and putting the pieces together.

Nothing here communicates. DTensor's own gather would trust that replicas agree, and would hang
if the ranks disagreed about the layout.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.wording import name_ranks


@dataclass(frozen=True)
class Fused:
    """A placement: `dim` holds several sections, and each rank has its slice of every one.

    `sections` is how many equal ones there are (3 for Q, K and V), or their full sizes.
    """

    dim: int
    sections: int | Sequence[int]

    def __post_init__(self) -> None:
        sizes = [self.sections] if isinstance(self.sections, int) else list(self.sections)
        if not sizes or any(not isinstance(size, int) or size < 1 for size in sizes):
            raise CannotCompare(
                f"{self}: give the number of equal sections, or a list of their full sizes"
            )


@dataclass(frozen=True)
class Reduced:
    """Each rank has a term of a reduction. With a `power`, the terms are norms of that order."""

    operation: str
    power: float | None = None


@dataclass(frozen=True)
class Flattened:
    """Each rank has a run of the elements of a tensor of this shape."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    """Ranks whose pieces combine, in order, and how."""

    ranks: tuple[int, ...]
    how: Fused | Reduced | Flattened


@dataclass(frozen=True)
class Piece:
    """Describes a tensor that one rank holds."""

    name: str
    alias: str
    """Differs from `name` for the second name of a tied weight."""
    ordinal: int
    """How many pieces of this alias the rank listed before."""
    rank: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: tuple[Axis, ...] = ()
    """In the order they are undone. Replication needs no axis: each replica is checked alone."""
    absent: bool = False
    """A gradient that is None. It counts as zeros."""
    restored_by: str | None = None
    """The key of `shards` whose function rearranges the whole tensor."""
    text: str | None = None
    """An output that is no number travels as this, with an empty tensor."""

    @property
    def nbytes(self) -> int:
        return 0 if self.absent else math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Replica:
    """A whole tensor, and the pieces it is made of."""

    value: Tensor
    pieces: tuple[Piece, ...]

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(piece.rank for piece in self.pieces)

    @cached_property
    def owners(self) -> Tensor | None:
        """The rank that each element came from, if each came from just one of several."""
        first = self.pieces[0]
        is_summed = any(isinstance(axis.how, Reduced) for axis in first.axes)
        if len(self.pieces) == 1 or first.restored_by or is_summed:
            return None
        labels = {
            p: torch.full(p.shape, p.rank, dtype=torch.int32, device="cpu") for p in self.pieces
        }
        return next(assemble(labels, {})).value


class ShapesDiffer(Exception):
    """The pieces of a tensor cannot be joined as declared."""


Restorers = Mapping[str, Callable[[Tensor], Tensor]]


def assemble(held: Mapping[Piece, Tensor], restorers: Restorers) -> Iterator[Replica]:
    """Every replica that the pieces of one tensor make up."""
    by_place = {(piece.alias, piece.ordinal, piece.rank): piece for piece in held}

    def join(piece: Piece, depth: int) -> Replica:
        if depth == 0:
            return Replica(held[piece], (piece,))
        axis, parts = piece.axes[depth - 1], []
        for rank in axis.ranks:
            partner = by_place.get((piece.alias, piece.ordinal, rank))
            if partner is None and isinstance(axis.how, Flattened):
                continue  # An optimizer keeps no state for an empty run.
            if partner is None or partner.axes[depth - 1 : depth] != (axis,):
                theirs = "does not pass it" if partner is None else "lays it out differently"
                raise CannotCompare(
                    f"rank {piece.rank} shares {piece.alias} among {name_ranks(axis.ranks)}, but "
                    f"rank {rank} {theirs}: pass the same tensors and shards= on those ranks"
                )
            parts.append(join(partner, depth - 1))
        value = _combine([part.value for part in parts], axis.how)
        return Replica(value, tuple(piece for part in parts for piece in part.pieces))

    used: set[Piece] = set()
    for piece in held:
        if piece in used:
            continue
        replica = join(piece, len(piece.axes))
        used.update(replica.pieces)
        if piece.restored_by is None:
            yield replica
        elif piece.restored_by in restorers:
            yield Replica(restorers[piece.restored_by](replica.value), replica.pieces)
        else:
            raise CannotCompare(
                f"the first rank runs the function in shards[{piece.restored_by!r}]: pass it there"
            )


_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def _combine(parts: list[Tensor], how: Fused | Reduced | Flattened) -> Tensor:
    if isinstance(how, Fused):
        return _concatenate(parts, how)
    if isinstance(how, Flattened):
        if sum(part.numel() for part in parts) != math.prod(how.shape):
            raise ShapesDiffer(f"runs of {_shapes(parts)} do not make up {how.shape}")
        return _concatenate(parts, Fused(0, 1)).view(how.shape)
    if len({part.shape for part in parts}) > 1:
        raise ShapesDiffer(f"terms of shapes {_shapes(parts)} cannot be reduced")
    terms = [part.double() if part.is_floating_point() else part for part in parts]
    if how.power:
        return torch.linalg.vector_norm(torch.stack(terms), how.power, dim=0)
    total = reduce(_REDUCTIONS[how.operation], terms)
    return total / len(terms) if how.operation == "avg" else total


def _concatenate(parts: list[Tensor], how: Fused) -> Tensor:
    # A rank left without a share may hold an empty tensor of any shape.
    filled = [(index, part) for index, part in enumerate(parts) if part.numel()] or [(0, parts[0])]
    try:
        sections = [
            part.split(_section_sizes(part.shape[how.dim], how, index, len(parts)), how.dim)
            for index, part in filled
        ]
        return torch.cat([cut for cuts in zip(*sections, strict=True) for cut in cuts], how.dim)
    except (IndexError, RuntimeError):
        fused = "" if how.sections == 1 else f" in sections {how.sections}"
        raise ShapesDiffer(
            f"shards of shapes {_shapes(parts)} do not join along dimension {how.dim}{fused}"
        ) from None


def _section_sizes(length: int, how: Fused, index: int, count: int) -> list[int]:
    """How the `index`th of `count` ranks divides its `length` rows among the sections."""
    sizes = [1] * how.sections if isinstance(how.sections, int) else list(how.sections)
    if all(length * size % sum(sizes) == 0 for size in sizes):
        return [length * size // sum(sizes) for size in sizes]
    chunks = [math.ceil(size / count) for size in sizes]
    chunked = [max(0, min(c, size - index * c)) for size, c in zip(sizes, chunks, strict=True)]
    spread = [size // count + (index < size % count) for size in sizes]
    return chunked if sum(chunked) == length else spread


def _shapes(parts: list[Tensor]) -> str:
    return ", ".join(dict.fromkeys(str(tuple(part.shape)) for part in parts))
