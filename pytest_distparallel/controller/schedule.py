"""Keeps one pool of ranks for each kind of test: starts them, runs tests on them, retires them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_distparallel.comms.trace_files import write_trace
from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.leases import Lease
from pytest_distparallel.controller.new_ranks import NewRanks
from pytest_distparallel.controller.plan import Kind, Plan
from pytest_distparallel.controller.pool import Pool, SessionNews, new_run_id
from pytest_distparallel.controller.retire import Retirement
from pytest_distparallel.controller.watching import Watch
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.watching import Settled
from pytest_distparallel.verdict import aftermath
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.explain import stall
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.explain.timeline import Timeline
from pytest_distparallel.verdict.fate import ISOLATED, Fate, decide, decide_after_check
from pytest_distparallel.verdict.holds import Holds
from pytest_distparallel.verdict.judging import Verdict, judge_start, judge_subtests
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.waiting import Limits, Run

# pytest's exit status.
_INTERRUPTED = 2
# For one small collective. Ranks that take longer are replaced, which is always safe.
_CHECK_PATIENCE = 10.0


def shared_depth(first: Sequence[object], second: Sequence[object]) -> int:
    """How many ancestors two nodes have in common, given their chains from the session down."""
    return sum(one is other for one, other in zip(first, second, strict=False))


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
    def __init__(
        self,
        new_ranks: NewRanks,
        console: Console,
        narrator: Narrator,
        limits: Limits,
        lease: Lease | None = None,
        tell_session: Callable[[SessionNews], None] = lambda _: None,
        remember_files: Callable[[Iterable[str]], None] = lambda _: None,
        watch: Watch | None = None,
    ) -> None:
        self._remember_files, self.watch = remember_files, watch
        self._tell_session, self._has_failed = tell_session, False
        self.new_ranks, self.console, self.narrator = new_ranks, console, narrator
        self._limits, self._lease = limits, lease
        self._open: dict[Pool, Kind] = {}
        self._has_started: set[Kind] = set()
        self._cannot_start: dict[Kind, str] = {}
        self._unforkable: set[str] = set()
        self._aftermath = Aftermath()

    def take_aftermath(self) -> Aftermath:
        """All that has happened outside tests since the last call."""
        taken, self._aftermath = self._aftermath, Aftermath()
        return taken

    def send_ahead(self, work: Work, ancestors: Sequence[object]) -> bool:
        """Begin the work that `run` will be given next, if nothing is to be done or told first."""
        self._retire_after_deaths()
        pool = self._kept_for(work.plan)
        if pool is None or self._aftermath != Aftermath() or self._must_leave_scopes(ancestors):
            return False
        self._begin(pool, work)
        return True

    def limits_for(self, plan: Plan) -> Limits:
        return replace(self._limits, test_timeout=plan.timeout)

    def run(self, work: Work) -> Ran:
        """On ranks of the work's kind, which are started if there are none."""
        if work.refusal:
            return NeverRan(work.refusal)
        plan, hosts, limits = work.plan, self.new_ranks.hosts, self.limits_for(work.plan)
        started: Pool | Verdict | None = next(
            (p for p in self._open if p.order is work.order), None
        )
        start_up = 0.0
        if started is None:
            self._retire_after_deaths()
            if (started := self._kept_for(plan)) is None:
                # This may wait for other xdist workers, so it comes before the test's clocks start.
                self._reserve_devices(plan.kind)
                asked = hosts.now()
                started = self._start(plan.kind, limits, work.name)
                start_up = hosts.now() - asked
            if isinstance(started, Pool):
                self._begin(started, work)
        if isinstance(started, Verdict):
            return NeverRan(started, self.console.take(), start_up)
        run, ending = self._watch(started, work, limits)
        ran = RanOnRanks(work, started, run, run.evidence, ending, start_up)
        # A job is part of a test in this process, which is watched as a whole.
        if self.watch is None or work.order.is_job:
            return ran
        has_failed = ending.kind != "finished" or any(r.ended_badly for r in run.records)
        return replace(ran, watched=self.watch.settle(has_failed))

    def keep_or_retire(self, ran: Ran, verdict: Verdict) -> Attempt:
        if isinstance(ran, NeverRan):
            return Attempt(verdict, output=ran.output, start_up=ran.start_up)
        work, pool, records = ran.work, ran.pool, ran.records
        plan, limits = work.plan, self.limits_for(work.plan)
        dismissal = ISOLATED if plan.isolate else None
        fate = decide([*records, *ran.run.allowed_deaths], verdict, dismissal, plan.kind.upkeep)
        pool.tests.append(work.name)
        self._has_failed |= verdict.outcome == "failed"
        if plan.kind.is_worker and plan.isolate and verdict.outcome == "passed":
            verdict, records = self._end_workers(pool, fate, limits, verdict, records)
        else:
            self._carry_out(pool, fate, limits)
        subtests, elapsed = judge_subtests(records, work.late), ran.run.clock.elapsed
        output = self.console.take()
        attempt = Attempt(
            verdict, records, subtests, output, ran.start_up, elapsed, ran.ending, ran.run.holds
        )
        return replace(attempt, has_watched=True) if ran.watched.sizes else attempt

    def _end_workers(
        self, pool: Pool, fate: Fate, limits: Limits, verdict: Verdict, ran: Sequence[RankRecord]
    ) -> tuple[Verdict, Sequence[RankRecord]]:
        """To their own harness, how they exit is part of the test."""
        earlier = self.take_aftermath()
        self._carry_out(pool, fate, limits)
        errors = self._aftermath.errors
        self._aftermath = earlier + replace(self._aftermath, errors=())
        if not errors:
            return verdict, ran
        exits = {r.rank: r.exited for r in pool.records if r.exited and r.exited.status}
        records = [replace(record, exited=exits.get(record.rank)) for record in ran]
        return replace(Verdict.of_teardown(errors), when="call"), records

    def _announce(self, records: Sequence[RankRecord], deadline: float) -> None:
        self.console.interject(aftermath.waiting_notice(records, deadline, self.narrator))

    def _retirement(self, pool: Pool, limits: Limits, status: int = 0) -> Retirement:
        status = status or int(self._has_failed)
        return Retirement(pool, limits, self.narrator, self._announce, status)

    def _watch(self, pool: Pool, work: Work, limits: Limits) -> tuple[Run, Ending]:
        def tell(records: Sequence[RankRecord]) -> None:
            deadline = min(limits.deadline(record.time_limit) for record in records)
            text = stall.notice(records, deadline, self.narrator)
            # Now, in case pytest is killed before the deadline.
            self._write_trace(pool, work)
            self.console.interject(f"{work.name} {text}")

        def announce(records: Sequence[RankRecord]) -> None:
            self._announce(records, limits.deadline())

        try:
            return pool.watch(tell, announce, self.watch.is_stuck if self.watch else bool)
        finally:
            self._write_trace(pool, work)

    def _write_trace(self, pool: Pool, work: Work) -> None:
        if work.trace and pool.timeline:
            trace = pool.timeline.trace(work.name, time.time(), self.narrator)
            if problem := write_trace(work.trace, trace):
                self._aftermath += Aftermath(notices=(problem,))

    def leave_scopes(self, staying: Sequence[object]) -> None:
        """Have all ranks tear down what the next test, with these ancestors, does not share."""
        if self._must_leave_scopes(staying):
            self._retire_after_deaths()
        for pool in list(self._open):
            if (keep := shared_depth(pool.scopes, staying)) < len(pool.scopes):
                pool.scopes = pool.scopes[:keep]
                pool.begin(m.LeaveScopes(new_run_id(), keep), self._limits)
                run, ending = pool.watch()
                heard = aftermath.of_teardown(run.evidence, ending, self.narrator)
                self._aftermath += heard
                error = next(iter(heard.errors), None)
                fate = decide(run.evidence, error, upkeep=self._open[pool].upkeep)
                self._carry_out(pool, fate, self._limits)

    def offer_devices(self) -> None:
        if self._lease and self._lease.devices and self._lease.is_wanted():
            self.dismiss("another worker needs the devices")
            self._lease.release()

    def dismiss(self, reason: str = "", which: Callable[[Kind], bool] = lambda _: True) -> None:
        self._retire_after_deaths()
        for pool, kind in list(self._open.items()):
            if which(kind):
                self._carry_out(pool, decide(pool.records, None, reason, kind.upkeep), self._limits)

    def close(self, is_interrupted: bool) -> None:
        try:
            if not is_interrupted:
                try:
                    return self.dismiss()
                except KeyboardInterrupt:
                    self._close_after_ctrl_c()
                    raise
            self._close_after_ctrl_c()
        finally:
            if self._lease:
                self._lease.close()

    def _close_after_ctrl_c(self) -> None:
        retirements = [self._retirement(pool, self._limits, _INTERRUPTED) for pool in self._open]
        try:
            for retirement in retirements:
                self._aftermath += retirement.after_ctrl_c()
                self._remember_files(retirement.pool.overwritten)
        except KeyboardInterrupt:
            for retirement in retirements:
                self._aftermath += retirement.cut_at_once()

    def _kept_for(self, plan: Plan) -> Pool | None:
        kept = (pool for pool, kind in self._open.items() if kind == plan.kind)
        return None if plan.isolate else next(kept, None)

    def _begin(self, pool: Pool, work: Work) -> None:
        pool.scopes = work.scopes
        pool.timeline = Timeline(pool.size, time.time()) if work.trace else None
        if self.watch and not (order := work.order).is_job:
            self.watch.begin(work.name, work.plan.kind.checks, order.allow, order.timeout, True)
        pool.begin(work.order, self.limits_for(work.plan), work.late)

    def _must_leave_scopes(self, staying: Sequence[object]) -> bool:
        return any(shared_depth(pool.scopes, staying) < len(pool.scopes) for pool in self._open)

    def _reserve_devices(self, kind: Kind) -> None:
        # Every world starts at the first device, where idle ranks keep a context and their memory.
        # In exclusive-process mode a GPU takes no second process at all.
        if self.new_ranks.holds_devices:
            self.dismiss("other ranks need the devices")
        if self._lease and len(self._lease.devices) < kind.size:
            self._lease.acquire(kind.size)

    def _start(self, kind: Kind, limits: Limits, test: str) -> Pool | Verdict:
        """Ranks that are ready for a test, or the reason why there are none."""
        if first := self._cannot_start.get(kind):
            return Verdict.failure(f"ranks could not start; see {first}", "setup")
        new_ranks = self.new_ranks
        if new_ranks.obstacle:
            return Verdict.failure(new_ranks.obstacle, "setup")
        if notice := new_ranks.replace_lost_host():
            self._aftermath += Aftermath(notices=(notice,))
        pool = Pool(
            new_ranks.hosts, self.console, kind.size, limits, kind.may_die, self._tell_session
        )
        self._open[pool] = kind
        specs = new_ranks.specs(pool.id, kind, self._lease.devices if self._lease else None)
        patience = limits.around_the_test().deadline() + new_ranks.start_allowance(kind)
        if pool.start(specs, patience):
            self._has_started.add(kind)
            reasons = {rank: each.obstacle for rank, each in pool.loaded.items()}
            news = {r: why for r, why in reasons.items() if why and why not in self._unforkable}
            self._unforkable.update(news.values())
            self._aftermath += aftermath.of_unforkable(news)
            return pool
        verdict = judge_start(pool.records, patience, self.narrator)
        self._carry_out(pool, decide(pool.records, verdict), limits)
        # Ranks that have started before get a second chance.
        if kind not in self._has_started:
            self._cannot_start[kind] = test
        self._has_started.discard(kind)
        return verdict

    def _retire_after_deaths(self) -> None:
        """The pools in which a rank has died since its last run."""
        self.new_ranks.hosts.catch_up()
        for pool in list(self._open):
            if len(pool.living) < pool.size:
                self._aftermath += aftermath.of_deaths_between_tests(pool.records)
                self._carry_out(pool, decide(pool.records), self._limits)

    def _carry_out(self, pool: Pool, fate: Fate, limits: Limits) -> None:
        if fate.action == "check":
            pool.begin(m.CheckBackend(new_run_id()), replace(limits, test_timeout=_CHECK_PATIENCE))
            fate = decide_after_check(pool.watch()[0].evidence, self._open[pool].upkeep)
        if fate.action != "keep":
            heard = self._retirement(pool, limits).carry_out(fate)
            pool.close()
            self._remember_files(pool.overwritten)
            kind = self._open.pop(pool)
            # A worker that serves one launch ends as it would under its own harness.
            is_news = fate.reason and (kind.kept_for or not kind.is_worker)
            self._aftermath += heard + Aftermath(reasons=(fate.reason,) if is_news else ())
