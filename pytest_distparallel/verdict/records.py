"""What the controller has learnt about one test: from each rank, and how the wait ended."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pytest_distparallel.wire import messages as m
from pytest_distparallel.wire.calls import Operation
from pytest_distparallel.wire.codec import Message


@dataclass
class RankRecord:
    rank: int
    ready: bool = False
    start_failure: str | None = None
    results: list[m.PhaseResult] = field(default_factory=list)
    finished: m.Finished | None = None
    exited: m.Exited | None = None
    position: m.Position | None = None
    stack: m.Stack | None = None
    parameters: m.Parameters | None = None
    time_limit: m.TimeLimit | None = None
    exit_request: m.ExitRequested | None = None
    needs_input: bool = False
    is_reporting: bool = False

    def hear(self, message: Message) -> None:
        match message:
            case m.Finished():
                self.finished = message
                self.results += message.results
            case m.PhaseResult():
                self.results.append(message)
                self.is_reporting = False
            case m.Raised():
                self.is_reporting = True
            case m.Position():
                self.position = message
            case m.Ready():
                self.ready = True
            case m.StartFailed():
                self.start_failure = self.start_failure or message.details
            case m.Exited():
                self.exited = message
            case m.Stack():
                self.stack = message
            case m.Parameters():
                self.parameters = message
            case m.TimeLimit():
                self.time_limit = message
            case m.ExitRequested():
                self.exit_request = message
            case m.NeedInput():
                self.needs_input = True

    @property
    def is_busy(self) -> bool:
        return self.finished is None and self.exited is None

    @property
    def phases(self) -> list[m.PhaseResult]:
        return [result for result in self.results if result.subtest is None]

    @property
    def failures(self) -> list[m.PhaseResult]:
        return [result for result in self.phases if result.outcome in ("failed", "xfailed")]

    @property
    def is_doomed(self) -> bool:
        """Whether this rank has settled the test's fate, whatever the others go on to do."""
        # After pytest.xfail() on one rank, a failure on another still counts.
        return self.exited is not None or any("XFailed" not in r.raised for r in self.failures)


@dataclass(frozen=True)
class Ending:
    """Why the controller stopped waiting."""

    kind: Literal["finished", "failure", "deadlock", "deadline", "unpaired", "parameters", "exit"]
    seconds: float = 0
    stuck: Mapping[int, Operation] = field(default_factory=dict)
