"""Runs a test on the ranks of its kind, and gathers what came of it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_distparallel.comms.trace_files import write_trace
from pytest_distparallel.controller.ctrl_c import DeferredCtrlC
from pytest_distparallel.controller.plan import Plan
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.controller.pools import Pools
from pytest_distparallel.controller.watching import Watch
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.watching import Settled
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.explain import stall
from pytest_distparallel.verdict.explain.timeline import Timeline
from pytest_distparallel.verdict.fate import ISOLATED, decide
from pytest_distparallel.verdict.holds import Holds
from pytest_distparallel.verdict.judging import Verdict, judge_subtests
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.waiting import Limits, Run
from pytest_distparallel.wording import count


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


class Scheduler:
    def __init__(self, pools: Pools, watch: Watch | None = None) -> None:
        self.pools, self.watch = pools, watch
        self._console, self._narrator = pools.console, pools.narrator
        # The pool whose ranks may be ahead, and the rest of its window.
        self._windowed: Pool | None = None
        self._window: deque[Work] = deque()
        self._ctrl_c = DeferredCtrlC()

    @property
    def begun(self) -> Work | None:
        """Between tests: what the ranks have gone on to. `run` must be given it next."""
        return self._window[0] if self._windowed else None

    def run(self, work: Work, following: Callable[[Pool], Iterable[Work]] = lambda _: ()) -> Ran:
        """On ranks of the work's kind, which are started if there are none.

        They may go on to what is `following`, for as long as the tests pass.
        """
        if work.refusal:
            return NeverRan(work.refusal)
        if self._windowed:
            pool, start_up = self._windowed, 0.0
            self._begin(pool, self._window.popleft())
        else:
            started, start_up = self.pools.pool_for(work.plan, work.name)
            if isinstance(started, Verdict):
                return NeverRan(started, self._console.take(), start_up)
            pool = started
            self._begin(pool, work, [*following(pool)] if self._may_open_window(pool) else [])
        if work.next_plan and not self._windowed:
            self.pools.expect(work.next_plan)
        run, ending = self._watch(pool, work, self.pools.limits_for(work.plan))
        self._keep_up(pool)
        ran = RanOnRanks(work, pool, run, run.evidence, ending, start_up)
        # A job is part of a test in this process, which is watched as a whole.
        if self.watch is None or work.order.is_job:
            return ran
        has_failed = ending.kind != "finished" or any(r.ended_badly for r in run.records)
        return replace(ran, watched=self.watch.settle(has_failed))

    def _may_open_window(self, pool: Pool) -> bool:
        # The watcher may fail a test of which the ranks know nothing bad.
        is_watching = self.watch and self.watch.is_wanted
        has_one_host = self.pools.new_ranks.hosts.share_host(0, pool.size - 1)
        return has_one_host and self.pools.is_quiet and not is_watching

    def _keep_up(self, pool: Pool) -> None:
        """What had to wait while the ranks were ahead happens once they no longer are."""
        if self._windowed and self.watch:
            if self.watch.is_wanted:
                pool.close_window()
            self.watch.defer(pool.may_be_ahead)
        if not pool.may_be_ahead:
            self._windowed = None
            self._ctrl_c.let_through()

    def abandon_window(self) -> None:
        """For a run that ends, or takes another course, while the ranks may be ahead."""
        if (pool := self._windowed) is None:
            return
        pool.settle_window()
        unseen = []
        while pool.may_be_ahead:
            unseen.append(self._window.popleft())
            self._begin(pool, unseen[-1])
        if unseen:
            self._console.take()
            tests = f"{count(len(unseen), 'test')} from {unseen[0].name} on"
            self.pools.note(Aftermath(notices=(f"the ranks had begun {tests}, with no report",)))
        self._keep_up(pool)

    def keep_or_retire(self, ran: Ran, verdict: Verdict) -> Attempt:
        if isinstance(ran, NeverRan):
            return Attempt(verdict, output=ran.output, start_up=ran.start_up)
        work, pool, records = ran.work, ran.pool, ran.records
        plan, limits = work.plan, self.pools.limits_for(work.plan)
        dismissal = ISOLATED if plan.isolate else None
        fate = decide([*records, *ran.run.allowed_deaths], verdict, dismissal, plan.kind.upkeep)
        pool.tests.append(work.name)
        self.pools.has_failed |= verdict.outcome == "failed"
        if plan.kind.is_worker and plan.isolate and verdict.outcome == "passed":
            verdict, records = self.pools.end_workers(pool, fate, limits, verdict, records)
        else:
            self.pools.carry_out(pool, fate, limits)
        subtests, elapsed = judge_subtests(records, work.late), ran.run.clock.elapsed
        output = self._console.take()
        attempt = Attempt(
            verdict, records, subtests, output, ran.start_up, elapsed, ran.ending, ran.run.holds
        )
        return replace(attempt, has_watched=True) if ran.watched.sizes else attempt

    def _watch(self, pool: Pool, work: Work, limits: Limits) -> tuple[Run, Ending]:
        def tell(records: Sequence[RankRecord]) -> None:
            deadline = min(limits.deadline(record.time_limit) for record in records)
            text = stall.notice(records, deadline, self._narrator)
            # Now, in case pytest is killed before the deadline.
            self._write_trace(pool, work)
            self._console.interject(f"{work.name} {text}")

        def announce(records: Sequence[RankRecord]) -> None:
            self.pools.announce(records, limits.deadline())

        def is_called_off() -> bool:
            self._keep_up(pool)
            return bool(self.watch and self.watch.is_stuck())

        try:
            return pool.watch(tell, announce, is_called_off)
        finally:
            self._write_trace(pool, work)

    def _write_trace(self, pool: Pool, work: Work) -> None:
        if work.trace and pool.timeline:
            trace = pool.timeline.trace(work.name, time.time(), self._narrator)
            if problem := write_trace(work.trace, trace):
                self.pools.note(Aftermath(notices=(problem,)))

    def _begin(self, pool: Pool, work: Work, following: Sequence[Work] = ()) -> None:
        pool.scopes = work.scopes
        pool.timeline = Timeline(pool.size, time.time()) if work.trace else None
        if self.watch and not (order := work.order).is_job:
            self.watch.begin(work.name, work.plan.kind.checks, order.allow, order.timeout, True)
        orders = [each.order for each in following]
        pool.begin(work.order, self.pools.limits_for(work.plan), work.late, orders)
        if following:
            self._windowed, self._window = pool, deque(following)
            self._ctrl_c.defer(at_once=pool.close_window)
