"""What the controller has learnt about one run: from each rank, and how the wait ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import WINDOW, Operation, Tally
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.history import History
from pytest_distparallel.protocol.messages import Finding
from pytest_distparallel.verdict.findings import Breach
from pytest_distparallel.wording import name_ranks

# Each with the rank that reported it.
Results = Sequence[tuple[int, m.PhaseResult]]


@dataclass(frozen=True)
class RankRecord:
    # Whether it is of a process that another launcher has started.
    is_watched: ClassVar[bool] = False

    rank: int
    # These five are about the process, and carry over from run to run.
    ready: bool = False
    start_failure: m.StartFailed | None = None
    holds_fixtures: bool = False
    exited: m.Exited | None = None
    paused_threads: int = 0

    results: tuple[m.PhaseResult, ...] = ()
    warnings: tuple[m.Warned, ...] = ()
    races: tuple[Finding, ...] = ()
    # The parts of its journal, and what it had yet to send when it was last looked at.
    journal: tuple[str, ...] = ()
    unsent: str = ""
    finished: m.Finished | None = None
    expectation: m.Expectation | None = None
    position: m.Position | None = None
    stack: m.Stack | None = None
    parameters: m.Parameters | None = None
    time_limit: m.TimeLimit | None = None
    # On the run's clock: from when the deadline counts.
    timed_from: float = 0
    exit_request: m.ExitRequested | None = None
    needs_input: bool = False
    is_reporting: bool = False
    closing: m.Closing | None = None

    def for_next_run(self) -> RankRecord:
        lasting = self.start_failure, self.holds_fixtures, self.exited, self.paused_threads
        return RankRecord(self.rank, self.ready, *lasting)

    def hearing(self, message: Message) -> RankRecord:
        match message:
            case m.Finished():
                return replace(
                    self,
                    finished=message,
                    journal=(*self.journal, message.journal),
                    results=(*self.results, *message.passed),
                    warnings=(*self.warnings, *message.warnings),
                )
            case m.PhaseResult():
                return replace(self, results=(*self.results, message), is_reporting=False)
            case m.Recorded():
                return replace(self, journal=(*self.journal, message.journal))
            case _ if isinstance(message, Finding):
                return replace(self, races=(*self.races, message))
            case m.Closing():
                return replace(self, closing=message, position=None)
            case m.Warned():
                return replace(self, warnings=(*self.warnings, message))
            case m.Raised():
                return replace(self, is_reporting=True)
            case m.Position():
                return replace(self, position=message, unsent=message.journal or self.unsent)
            case m.Expectation():
                return replace(self, expectation=message)
            case m.Holding():
                return replace(self, holds_fixtures=message.fixtures)
            case m.Ready():
                return replace(self, ready=True)
            case m.StartFailed():
                return replace(self, start_failure=self.start_failure or message)
            case m.Exited():
                return replace(self, exited=message, journal=(*self.journal, message.journal))
            case m.Stack():
                return replace(self, stack=message, unsent=message.journal or self.unsent)
            case m.Parameters():
                return replace(self, parameters=message)
            case m.TimeLimit():
                return replace(self, time_limit=message)
            case m.ExitRequested():
                return replace(self, exit_request=message, needs_input=False)
            case m.NeedInput():
                return replace(self, needs_input=True)
            case m.Paused():
                return replace(self, paused_threads=self.paused_threads + message.threads)
        return self

    @property
    def is_busy(self) -> bool:
        return self.finished is None and self.exited is None

    @property
    def tally(self) -> Tally | None:
        source = self.finished or self.position
        return source.tally if source else None

    @property
    def counts(self) -> Tally:
        """Its tally with no checksums. That of a rank which died is made from its journal."""
        whole = self.finished.tally if self.finished else self.history.tally()
        return replace(
            whole, lanes={n: (who, calls, 0) for n, (who, calls, _) in whole.lanes.items()}
        )

    @cached_property
    def history(self) -> History:
        return History.read((*self.journal, self.unsent))

    @property
    def recent_calls(self) -> Sequence[Operation]:
        if self.position and self.position.detailed and not self.exited:
            return self.position.operations
        return [call for call in self.history.operations[-WINDOW:] if call.number]

    @property
    def phases(self) -> list[m.PhaseResult]:
        return [result for result in self.results if result.subtest is None]

    @property
    def failures(self) -> list[m.PhaseResult]:
        """Expected ones too."""
        return [r for r in self.results if r.subtest is None and r.outcome in ("failed", "xfailed")]

    @property
    def ended_badly(self) -> bool:
        return self.exited is not None or bool(self.failures)

    @property
    def is_unwinding(self) -> bool:
        """For a rank that has been interrupted: whether it is known to be tearing down."""
        return self.is_interrupted or bool(self.position and self.position.phase == "teardown")

    @property
    def is_interrupted(self) -> bool:
        return bool(self.exit_request or (self.position and self.position.is_interrupted))

    @property
    def has_let_go(self) -> bool:
        return bool(self.closing and self.closing.has_let_go)

    @property
    def broke_off(self) -> bool:
        """Whether it died, or failed before its teardown."""
        return self.exited is not None or any(f.when != "teardown" for f in self.failures)


@dataclass(frozen=True)
class Ending:
    """Why the controller stopped waiting. "settled": nothing to come could change the verdict."""

    kind: Literal["finished", "settled", "deadlock", "deadline", "parameters", "exit"]
    seconds: float = 0
    stuck: Mapping[int, Operation] = field(default_factory=dict)
    # Whether ranks that finished without a failure left calls unmatched among themselves.
    unpaired: bool = False
    breaches: Sequence[Breach] = ()
    # The rules that are turned off, and the ranks that died as they may.
    allow: Sequence[str] = ()
    allowed_deaths: Sequence[RankRecord] = ()


def crash_of(result: m.PhaseResult) -> dict[str, Any]:
    return (result.longrepr.get("reprcrash") or {}) if isinstance(result.longrepr, dict) else {}


def message_of(result: m.PhaseResult) -> str:
    if isinstance(result.longrepr, dict):
        return str(crash_of(result).get("message", ""))
    lines = str(result.longrepr or result.xfail_reason).strip().splitlines() or [""]
    # A formatted traceback ends with its message, and pytest's own texts mark theirs with an E.
    marked = [line[1:].strip() for line in lines if line.startswith("E   ")]
    return marked[0] if marked else lines[-1] if "Traceback (" in str(result.longrepr) else lines[0]


def warnings_of(records: Sequence[RankRecord]) -> tuple[m.Warned, ...]:
    """Each once, labelled with the ranks that gave it."""
    ranks: dict[m.Warned, list[int]] = {}
    for record in records:
        for warned in record.warnings:
            ranks.setdefault(warned, []).append(record.rank)
    return tuple(replace(w, text=f"{w.text} [{name_ranks(ranks[w])}]") for w in ranks)
