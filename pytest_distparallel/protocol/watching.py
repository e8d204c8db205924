"""What a watcher, the processes that it watches and the pytest process say to one another.

A watched process also sends what a rank would: its journal, findings, spans and positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_distparallel.protocol.calls import Tally
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.stacks import Frame


@dataclass(frozen=True)
class Terms(Message):
    """How new worlds are watched. pytest sends them for each test, and a new process gets them."""

    # The test's id, or the command.
    name: str = ""
    checks: str = "off"
    allow: Sequence[str] = ()
    idle_threads: Sequence[str] = ()
    stall: float | None = None
    # In seconds. No wait is counted on to time out later than that.
    deadline: float | None = None
    # How the names of the traces' files begin.
    trace: str | None = None
    # The process that runs the test or the command. Else ranks do, whose deadline is seen to.
    owner: int | None = None


# A watched process to its watcher


@dataclass(frozen=True)
class Joined(Message):
    """It is about to make a default group. Each of those has a connection of its own."""

    # The same for all that meet through one store.
    world: str
    rank: int
    size: int
    pid: int


@dataclass(frozen=True)
class Unwatchable(Message):
    reason: str


@dataclass(frozen=True)
class AtHome(Message):
    """It has used the simulated device that is taken to be its own."""


@dataclass(frozen=True)
class Left(Message):
    """It is ending, or has done with this world."""

    tally: Tally
    journal: str
    has_failed: bool


# The watcher to a watched process


@dataclass(frozen=True)
class Quit(Message):
    """End at once, with status 0."""


@dataclass(frozen=True)
class Abort(Message):
    """For the pytest process, which must live: have the device give up its calls."""


# Between the watcher and the pytest process


@dataclass(frozen=True)
class Report(Message):
    headline: str
    text: str
    site: Frame | None = None
    # A `Fault`. With none, it only helps to explain a failure that is not ours.
    fault: str | None = None


@dataclass(frozen=True)
class Stuck(Message):
    """Watched processes have been ended, and the test has not."""


@dataclass(frozen=True)
class Settle(Message):
    """A phase of the test has ended."""

    has_failed: bool
    # At the run's end, which hears of the worlds that went wrong after their tests.
    is_last: bool = False


@dataclass(frozen=True)
class Settled(Message):
    reports: Sequence[Report] = ()
    # Of each world that has been at work since the last time.
    sizes: Sequence[int] = ()

    @property
    def faults(self) -> list[Report]:
        return [report for report in self.reports if report.fault]
