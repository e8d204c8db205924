"""What a simulated device finds in a process's use of its streams and its memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.stacks import Frame


@dataclass(frozen=True)
class Stream(Message):
    device: int
    # The default stream's is 0.
    id: int
    # Whether torch took it from its pool, as it does for a future's callback.
    is_pooled: bool = False
    made_at: Frame | None = None


@dataclass(frozen=True)
class Use(Message):
    """An access to a tensor's memory."""

    # Empty for a write of the host's that only a checksum showed.
    action: str
    # None if that is not known.
    writes: bool | None
    data: str
    # None for the host. A call is on the stream that waited for it, or else that launched it.
    stream: Stream | None
    site: Frame | None
    # A library's frames between that line and the access, innermost first.
    through: Sequence[Frame] = ()
    in_backward_pass: bool = False
    call: Operation | None = None
    # Whether it is a call that no stream has waited for.
    is_in_flight: bool = False


@dataclass(frozen=True)
class StreamRace(Message):
    """Two uses of the same bytes with nothing to order them."""

    earlier: Use
    later: Use
    # Set if the later one is of another tensor, which may have got the earlier one's memory.
    allocated_on: Stream | None = None
    freed_at: Frame | None = None

    @property
    def rule(self) -> Literal["stream-race", "early-free", "host-race"]:
        if self.allocated_on:
            return "early-free"
        return "stream-race" if self.later.stream else "host-race"


@dataclass(frozen=True)
class OtherDevice(Message):
    """A rank has allocated or pinned memory on a device that it was not given."""

    device: str
    # The rank that was given it, if any was.
    owner: int | None
    pins: bool
    site: Frame | None
    through: Sequence[Frame] = ()
    # Empty for the main thread.
    thread: str = ""
    # What was bringing back a tensor that another rank had pickled, if anything was.
    loader: Literal["", "file", "object"] = ""


@dataclass(frozen=True)
class LeftDevice(Message):
    """A rank has ended a test in which it used only devices other than its own."""
