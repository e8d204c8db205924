"""Moving descriptions and tensors between ranks.

Everything travels as bytes through all_gather on one group, so that the
check needs no send, no gather, no CPU backend and no float64 on the device.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pytest_distparallel.parity.sharded.layout import Piece

T = TypeVar("T")

ALIGNMENT = 16
FIRST_FRAME = 16 << 10
"""Most messages fit in this, and so need one collective rather than a second for their size."""
IN_FLIGHT = 32 << 20
"""Bounds the device memory of one collective, and roughly what the judge buffers at a time."""


@dataclass(frozen=True)
class Exchange:
    """Ranks are numbered as in the world, whatever the group. Its first member judges."""

    group: dist.ProcessGroup | None
    rank: int
    members: tuple[int, ...]
    device: torch.device

    @classmethod
    def over(cls, group: dist.ProcessGroup | None) -> Exchange:
        if not (dist.is_available() and dist.is_initialized()):
            return cls(None, 0, (0,), torch.device("cpu"))
        group = group or dist.group.WORLD
        members = tuple(dist.get_process_group_ranks(group))
        return cls(group, dist.get_rank(), members, carrier(dist.get_backend_config(group)))

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_judge(self) -> bool:
        return self.rank == self.members[0]

    def share(self, message: T) -> list[T]:
        """Every rank's message, on every rank."""
        if self.size == 1:
            return [message]
        frame = _frame(message)
        heads = self._all_gather(frame[:FIRST_FRAME], FIRST_FRAME)
        rest = max(map(_length, heads)) - FIRST_FRAME
        if rest > 0:
            tails = self._all_gather(frame[FIRST_FRAME:], rest)
            heads = [torch.cat(both) for both in zip(heads, tails, strict=True)]
        return [pickle.loads(head[8 : _length(head)].numpy().tobytes()) for head in heads]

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
            ends[piece.rank] += _aligned(piece.nbytes)

        def slot(buffer: Tensor, piece: Piece) -> Tensor:
            return buffer[starts[piece] :][: piece.nbytes].view(piece.dtype).view(piece.shape)

        outgoing = _bytes(ends[self.rank])
        for piece in pieces:
            if piece.rank == self.rank and not piece.absent:
                slot(outgoing, piece).copy_(own[piece])
        incoming = {rank: _bytes(end) for rank, end in ends.items() if self.is_judge}
        step, longest = _aligned(IN_FLIGHT // self.size), max(ends.values())
        for start in range(0, longest, step):
            length = min(step, longest - start)
            parts = self._all_gather(outgoing[start : start + length], length)
            for buffer, part in zip(incoming.values(), parts, strict=False):
                window = buffer[start : start + length]
                window.copy_(part[: len(window)])
        return {p: slot(incoming[p.rank], p) for p in pieces if incoming and not p.absent}

    def _all_gather(self, data: Tensor, length: int) -> list[Tensor]:
        padded = torch.zeros(_aligned(length), dtype=torch.uint8, device=self.device)
        padded[: len(data)] = data
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded, self.group)
        return [part.cpu() for part in parts]


def carrier(backend_config: str) -> torch.device:
    """The device whose tensors a group takes, given a config such as "cpu:a,xyz:b"."""
    types = [entry.partition(":")[0] for entry in backend_config.split(",")]
    return torch.device("cpu" if "cpu" in types else types[0])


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


def _frame(message: object) -> Tensor:
    body = pickle.dumps(message)
    header = (8 + len(body)).to_bytes(8, "little")
    return torch.frombuffer(bytearray(header + body), dtype=torch.uint8)


def _length(frame: Tensor) -> int:
    return int.from_bytes(bytes(frame[:8].tolist()), "little")


def _bytes(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.uint8, device="cpu")


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
