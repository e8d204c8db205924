"""A rank's communication, as others hear of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.stacks import Frame

# The thread of a call that a future's callback made, on one of the backend's own threads.
CALLBACK = "a callback"
# How many of a rank's calls count as recent. Older ones are taken to have completed.
WINDOW = 1024

# What one rank sends to another, or expects from it: the dtype, the shape and the bytes.
Parcel = tuple[str, Sequence[int], int]
# The rules that a rank checks for itself.
RaceRule = Literal["read-before-wait", "changed-in-flight", "never-waited", "thread-order"]
# A file, a line and a function. Unlike a Frame it is encoded without a call into Python.
Line = tuple[str, int, str]


@dataclass(frozen=True)
class Sharding(Message):
    """A call of `fully_shard`."""

    # Its number in the test, and the same among those that came from one stack.
    number: int
    stack: Sequence[Line]
    repeat: int


@dataclass(frozen=True)
class Module(Message):
    """The module for which DDP or FSDP made a call."""

    wrapper: str
    # For FSDP its path, which is empty for the root.
    name: str
    # The class of the model that the path starts from, if that is no FSDP root.
    within: str = ""
    # That of the root that the path starts from, since two models may have the same paths.
    root: Sharding | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Flaw(Message):
    """What NCCL would refuse or get wrong in one rank's call."""

    kind: Literal["strided", "formats", "unwritten", "dtype", "bitwise"]
    # The argument at fault, in words.
    given: str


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
    nbytes: int = 0
    # Whether the function that made it also waits for it.
    blocks: bool = True
    # The stack without torch's own frames, innermost first.
    callers: Sequence[Line] = ()
    module: Module | None = None
    # Empty for the main thread.
    thread: str = ""
    # A transfer has one parcel, and an all-to-all has one of each kind for each member.
    sends: Sequence[Parcel] = ()
    receives: Sequence[Parcel] = ()

    # Whether it was recorded at the level "all". The rest is recorded only there.
    is_strict: bool = False
    # Whether an accelerator's backend would carry it on a cluster.
    is_portable: bool = False
    # The shapes that all members should share, each with its number of elements.
    shapes: Sequence[tuple[int, str]] = ()
    flaw: Flaw | None = None

    def again(self, issued: int, number: int, batch: int) -> Operation:
        """Several times as quick as `replace`, and a test may make millions of calls."""
        call = object.__new__(Operation)
        vars(call).update(vars(self), issued=issued, number=number, batch=batch)
        return call


@dataclass(frozen=True)
class Race(Message):
    """What a rank did while a call was in flight, or left undone."""

    rule: RaceRule
    operation: Operation
    # The operator or call that touched the tensor, if it was seen, and its line.
    action: str = ""
    site: Frame | None = None
    # The call that another thread was making.
    rival: Operation | None = None
    # Whether the test had waited for a later call of the group, which on NCCL would do.
    is_overtaken: bool = False


@dataclass(frozen=True)
class Tally(Message):
    """A rank's communication in one test, in enough detail to compare with its peers'."""

    # Per lane: its members, the number of calls, and a checksum of their signatures.
    lanes: Mapping[str, tuple[Sequence[int], int, int]] = field(default_factory=dict)
    # False if a call broke off or ranks were renumbered, so that comparing would mislead.
    comparable: bool = True
    # Must be the same on all ranks for them to stay in step.
    step: Sequence[int] = ()
    # The lane and number of each call that broke off. None if more than that is amiss.
    broken: Sequence[tuple[str, int]] | None = None
