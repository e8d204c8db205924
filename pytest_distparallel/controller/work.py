"""A test for ranks to run, and what comes of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_distparallel.controller.plan import Plan
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.watching import Settled
from pytest_distparallel.verdict.holds import Holds
from pytest_distparallel.verdict.judging import Verdict
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.waiting import Run


@dataclass(frozen=True)
class Work:
    """One test, for ranks to run."""

    name: str
    plan: Plan
    order: m.RunTest
    # The collectors whose fixtures stay set up after it.
    scopes: Sequence[object]
    late: m.Expectation | None = None
    must_call: bool = True
    # The file for its trace.
    trace: Path | None = None
    # The verdict on a test that cannot have the ranks that it asks for.
    refusal: Verdict | None = None
    # That of the next test, if it is distributed.
    next_plan: Plan | None = None


@dataclass(frozen=True)
class RanOnRanks:
    """What the ranks did. They are yet to be kept or retired."""

    work: Work
    pool: Pool
    run: Run
    records: Sequence[RankRecord]
    ending: Ending
    start_up: float
    # What was found in the processes that they started.
    watched: Settled = field(default_factory=Settled)


@dataclass(frozen=True)
class NeverRan:
    verdict: Verdict
    output: Mapping[str, str] = field(default_factory=dict)
    start_up: float = 0


Ran = RanOnRanks | NeverRan


@dataclass(frozen=True)
class Attempt:
    """What came of one run of a test, in the end."""

    verdict: Verdict
    records: Sequence[RankRecord] = ()
    subtests: Sequence[tuple[m.PhaseResult, Verdict]] = ()
    output: Mapping[str, str] = field(default_factory=dict)
    start_up: float = 0
    elapsed: float = 0
    ending: Ending = field(default_factory=lambda: Ending("finished"))
    holds: Holds | None = None
    # Those of the test's other variations.
    more_warnings: Sequence[m.Warned] = ()
    has_watched: bool = False
