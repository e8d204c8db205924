"""A rank's communication, as others hear of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_distparallel.wire.codec import Message
from pytest_distparallel.wire.frames import Frame


@dataclass(frozen=True)
class Operation(Message):
    """One collective or point-to-point call. Ranks are numbered as in the whole world."""

    # The rank's count of communication events when it was issued; its id on that rank.
    issued: int
    name: str
    group: str
    members: Sequence[int]
    # Calls that pair up with one another share a lane, and the same number in it.
    lane: str
    number: int
    # What every member must agree on, and how to show the call's data.
    signature: str
    data: str
    site: Frame | None
    peer: int | None = None
    tag: int = 0
    # Calls in one queue run in order, but for those of one batch, which run together.
    queue: str | None = None
    batch: int = 0


@dataclass(frozen=True)
class Tally(Message):
    """A rank's communication in one test, in enough detail to compare with its peers'."""

    # Per lane: its members, the number of calls, and a checksum of their signatures.
    lanes: Mapping[str, tuple[Sequence[int], int, int]] = field(default_factory=dict)
    # False if a call broke off or ranks were renumbered, so that comparing would mislead.
    comparable: bool = True
    # Must be the same on all ranks for them to stay in step.
    step: Sequence[int] = ()
