"""Moving tensors to the rank that judges them.

They travel as bytes through `all_gather` alone, 32 MiB at a time, so a small model takes three
collectives and the backend needs no send, no CPU support and no float64.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pytest_distparallel.parity.sharded.layout import Piece
from pytest_distparallel.tools.sharing import Peers, aligned

IN_FLIGHT = 32 << 20
"""Bounds the device memory of one collective, and roughly what the judge buffers at a time."""


class Exchange(Peers):
    """The first member judges."""

    @property
    def is_judge(self) -> bool:
        return self.rank == self.members[0]

    def collect(
        self, pieces: Sequence[Piece], own: Mapping[Piece, Tensor]
    ) -> Iterator[dict[Piece, Tensor]]:
        """On the judge, the pieces of one tensor after another. Every rank must exhaust it."""
        judge = self.members[0]
        for tensors in _rounds(pieces):
            travelling = [piece for group in tensors for piece in group if piece.rank != judge]
            arrived = self._send_to_judge(travelling, own)
            for group in tensors if self.is_judge else ():
                yield {
                    piece: torch.zeros(piece.shape, dtype=piece.dtype, device="cpu")
                    if piece.absent
                    else (own[piece] if piece.rank == judge else arrived[piece])
                    for piece in group
                }

    def _send_to_judge(
        self, pieces: Sequence[Piece], own: Mapping[Piece, Tensor]
    ) -> dict[Piece, Tensor]:
        starts, ends = {}, dict.fromkeys(self.members, 0)
        for piece in pieces:
            starts[piece] = ends[piece.rank]
            ends[piece.rank] += aligned(piece.nbytes)

        def slot(buffer: Tensor, piece: Piece) -> Tensor:
            return buffer[starts[piece] :][: piece.nbytes].view(piece.dtype).view(piece.shape)

        outgoing = _bytes(ends[self.rank])
        for piece in pieces:
            if piece.rank == self.rank and not piece.absent:
                slot(outgoing, piece).copy_(own[piece])
        incoming = {rank: _bytes(end) for rank, end in ends.items() if self.is_judge}
        step, longest = aligned(IN_FLIGHT // self.size), max(ends.values())
        for start in range(0, longest, step):
            length = min(step, longest - start)
            parts = self.all_gather(outgoing[start : start + length], length)
            for buffer, part in zip(incoming.values(), parts, strict=False):
                window = buffer[start : start + length]
                window.copy_(part[: len(window)])
        return {p: slot(incoming[p.rank], p) for p in pieces if incoming and not p.absent}


def _rounds(pieces: Sequence[Piece]) -> Iterator[list[list[Piece]]]:
    """Groups of whole tensors, each large enough to be worth a collective."""
    by_name: dict[str, list[Piece]] = {}
    for piece in pieces:
        by_name.setdefault(piece.name, []).append(piece)
    tensors, size = [], 0
    for group in by_name.values():
        tensors.append(group)
        size += sum(piece.nbytes for piece in group)
        if size >= IN_FLIGHT:
            yield tensors
            tensors, size = [], 0
    yield tensors


def _bytes(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.uint8, device="cpu")
