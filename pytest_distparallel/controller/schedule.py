"""Runs a test on the ranks of its kind, and gathers what came of it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_distparallel.comms.trace_files import write_trace
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.controller.pools import Pools
from pytest_distparallel.controller.watching import Watch
from pytest_distparallel.controller.window import Window
from pytest_distparallel.controller.work import Attempt, NeverRan, Ran, RanOnRanks, Work
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.explain import stall
from pytest_distparallel.verdict.explain.timeline import Timeline
from pytest_distparallel.verdict.fate import ISOLATED, decide
from pytest_distparallel.verdict.judging import Verdict, judge_subtests
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.waiting import Limits, Run
from pytest_distparallel.wording import count


class Scheduler:
    def __init__(self, pools: Pools, watch: Watch | None = None) -> None:
        self.pools, self.watch = pools, watch
        self._console, self._narrator = pools.console, pools.narrator
        self._window: Window | None = None

    @property
    def begun(self) -> Work | None:
        """Between tests: what the ranks have gone on to. `run` must be given it next."""
        window = self._window
        return window.waiting[0] if window and window.pool.has_gone_on else None

    def run(self, work: Work, following: Callable[[Pool], Iterable[Work]] = lambda _: ()) -> Ran:
        """On ranks of the work's kind, which are started if there are none.

        They may go on to what is `following`, for as long as the tests pass.
        """
        if work.refusal:
            return NeverRan(work.refusal)
        if self._window and self.begun:
            pool, start_up = self._window.pool, 0.0
            self._begin(pool, self._window.waiting.popleft())
            self._window.top_up()
        else:
            self.keep_up()
            started, start_up = self.pools.pool_for(work.plan, work.name)
            if isinstance(started, Verdict):
                return NeverRan(started, self._console.take(), start_up)
            pool = started
            self._open_window(pool, work, following)
        self.pools.look_ahead(pool, work.plan, work.next_plan)
        run, ending = self._watch(pool, work, self.pools.limits_for(work.plan))
        self.keep_up(is_reported=False)
        ran = RanOnRanks(work, pool, run, run.evidence, ending, start_up)
        # A job is part of a test in this process, which is watched as a whole.
        if self.watch is None or work.order.is_job:
            return ran
        has_failed = ending.kind != "finished" or any(r.ended_badly for r in run.records)
        return replace(ran, watched=self.watch.settle(has_failed))

    def _open_window(
        self, pool: Pool, work: Work, following: Callable[[Pool], Iterable[Work]]
    ) -> None:
        # The watcher may fail a test of which the ranks know nothing bad.
        is_watching = self.watch and self.watch.is_wanted
        has_one_host = self.pools.new_ranks.hosts.share_host(0, pool.size - 1)
        is_one = is_watching or not (has_one_host and self.pools.is_quiet)
        self._window = window = Window(pool, () if is_one else following(pool), self.watch)
        self._begin(pool, work, [each.order for each in window.waiting])
        if window.waiting:
            window.defer_ctrl_c()

    def keep_up(self, is_reported: bool = True) -> None:
        """Raises a Ctrl-C that was put off, unless that would lose a test's result."""
        if self._window:
            self._window.keep_up(is_reported)

    def abandon_window(self) -> None:
        """For a run that ends, or takes another course, while the ranks may be ahead."""
        if (window := self._window) is None:
            return
        window.pool.settle_window()
        unseen = []
        while self.begun:
            unseen.append(window.waiting.popleft())
            self._begin(window.pool, unseen[-1])
        if unseen:
            self._console.take()
            tests = f"{count(len(unseen), 'test')} from {unseen[0].name} on"
            self.pools.note(Aftermath(notices=(f"the ranks had begun {tests}, with no report",)))
        self.keep_up()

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
            self.keep_up(is_reported=False)
            return bool(self.watch and self.watch.is_stuck())

        try:
            in_batches = bool(self._window and self._window.may_batch)
            return pool.watch(tell, announce, is_called_off, in_batches)
        finally:
            self._write_trace(pool, work)

    def _write_trace(self, pool: Pool, work: Work) -> None:
        if work.trace and pool.timeline:
            trace = pool.timeline.trace(work.name, time.time(), self._narrator)
            if problem := write_trace(work.trace, trace):
                self.pools.note(Aftermath(notices=(problem,)))

    def _begin(self, pool: Pool, work: Work, following: Sequence[m.RunTest] = ()) -> None:
        pool.scopes = work.scopes
        pool.timeline = Timeline(pool.size, time.time()) if work.trace else None
        if self.watch and not (order := work.order).is_job:
            self.watch.begin(work.name, work.plan.kind.checks, order.allow, order.timeout, True)
        pool.begin(work.order, self.pools.limits_for(work.plan), work.late, following)
