"""Which positions of a sequence each rank holds."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Split:
    """A sequence of `length` positions, shared equally among the ranks of `group`."""

    group: ProcessGroup
    length: int
    zigzag: bool = False
    """Pair an early chunk with a late one, so that a causal mask leaves all ranks equal work."""

    def __post_init__(self) -> None:
        chunks = self.group.size() * (2 if self.zigzag else 1)
        if self.length % chunks:
            raise ValueError(
                f"{self.length} positions do not make {chunks} equal chunks: "
                f"pad the sequence to a multiple of {chunks}"
            )

    def positions(self, rank: int) -> Tensor:
        size, everything = self.group.size(), torch.arange(self.length)
        if not self.zigzag:
            return everything.chunk(size)[rank]
        chunks = everything.chunk(2 * size)
        return torch.cat([chunks[rank], chunks[-1 - rank]])

    @property
    def own_positions(self) -> Tensor:
        return self.positions(self.group.rank())

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's share."""
        return _select(whole, dim, self.own_positions)

    def to_rank_order(self, whole: Tensor, dim: int) -> Tensor:
        """Every rank's share, one after another."""
        return _select(whole, dim, self._rank_order)

    def to_text_order(self, joined: Tensor, dim: int) -> Tensor:
        """Undoes `to_rank_order`."""
        return _select(joined, dim, self._rank_order.argsort())

    @property
    def _rank_order(self) -> Tensor:
        return torch.cat([self.positions(rank) for rank in range(self.group.size())])


def _select(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    return x.index_select(dim, positions.to(x.device))
