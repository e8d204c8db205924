"""Telling every rank of a group what the others have.

Everything travels as bytes through all_gather on that group, so that it needs no send, no gather,
no CPU backend and no float64 on the device.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pytest_distparallel.tools.record import unrecorded
from pytest_distparallel.wording import fold, name_ranks

T = TypeVar("T")
C = TypeVar("C", bound="Peers")

ALIGNMENT = 16
FIRST_FRAME = 16 << 10
"""Most messages fit in this, and so need one collective rather than a second for their size."""


@dataclass(frozen=True)
class Peers:
    """The ranks of a group, numbered as in the world."""

    group: dist.ProcessGroup | None
    rank: int
    members: tuple[int, ...]
    device: torch.device

    @classmethod
    def over(cls: type[C], group: dist.ProcessGroup | None) -> C:
        if not (dist.is_available() and dist.is_initialized()):
            return cls(None, 0, (0,), torch.device("cpu"))
        group = group or dist.group.WORLD
        members = tuple(dist.get_process_group_ranks(group))
        return cls(group, dist.get_rank(), members, carrier(dist.get_backend_config(group)))

    @property
    def size(self) -> int:
        return len(self.members)

    def share(self, message: T) -> list[T]:
        """Every rank's message, on every rank."""
        if self.size == 1:
            return [message]
        frame = _frame(message)
        heads = self.all_gather(frame[:FIRST_FRAME], FIRST_FRAME)
        rest = max(map(_length, heads)) - FIRST_FRAME
        if rest > 0:
            tails = self.all_gather(frame[FIRST_FRAME:], rest)
            heads = [torch.cat(both) for both in zip(heads, tails, strict=True)]
        return [pickle.loads(head[8 : _length(head)].numpy().tobytes()) for head in heads]

    def open(self, call: str, prepare: Callable[[], T]) -> dict[int, T]:
        """Begin a collective `call`: what each rank has prepared, or the same error on them all."""
        __tracebackhide__ = True
        cause = None
        try:
            opening = Opening(call, prepare())
        except Exception as error:
            kind = type(error) if type(error) in (TypeError, ValueError) else RuntimeError
            opening, cause = Opening(call, kind(str(error) or repr(error))), error
        openings: dict[int, Any] = dict(zip(self.members, self.share(opening), strict=True))
        if len(calls := fold({rank: each.call for rank, each in openings.items()})) > 1:
            made = "; ".join(f"{name_ranks(ranks)} called {name}" for name, ranks in calls.items())
            raise ValueError(f"{made}: make the same call on every rank")
        prepared = {rank: each.prepared for rank, each in openings.items()}
        if errors := {r: each for r, each in prepared.items() if isinstance(each, Exception)}:
            first = errors[min(errors)]
            ranks = name_ranks(rank for rank, each in errors.items() if str(each) == str(first))
            is_ours = isinstance(cause, TypeError | ValueError)
            raise type(first)(f"{call} on {ranks}: {first}") from None if is_ours else cause
        return prepared

    def all_gather(self, data: Tensor, length: int) -> list[Tensor]:
        padded = torch.zeros(aligned(length), dtype=torch.uint8, device=self.device)
        padded[: len(data)] = data
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        with unrecorded():
            dist.all_gather(parts, padded, self.group)
        return [part.cpu() for part in parts]


@dataclass(frozen=True)
class Opening:
    call: str
    prepared: Any


def carrier(backend_config: str) -> torch.device:
    """The device whose tensors a group takes, given a config such as "cpu:a,xyz:b"."""
    types = [entry.partition(":")[0] for entry in backend_config.split(",")]
    return torch.device("cpu" if "cpu" in types else types[0])


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def _frame(message: object) -> Tensor:
    body = pickle.dumps(message)
    header = (8 + len(body)).to_bytes(8, "little")
    return torch.frombuffer(bytearray(header + body), dtype=torch.uint8)


def _length(frame: Tensor) -> int:
    return int.from_bytes(bytes(frame[:8].tolist()), "little")
