"""Keeps one pool of ranks for each kind of test: starts them, and keeps or retires them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.leases import Lease
from pytest_distparallel.controller.new_ranks import NewRanks
from pytest_distparallel.controller.plan import Kind, Plan
from pytest_distparallel.controller.pool import Pool, SessionNews, new_run_id
from pytest_distparallel.controller.retire import Retirement
from pytest_distparallel.controller.spares import Spares
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.verdict import aftermath
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.fate import Fate, decide, decide_after_check
from pytest_distparallel.verdict.judging import Verdict, judge_start
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.waiting import Limits

# pytest's exit status.
_INTERRUPTED = 2
# For one small collective. Ranks that take longer are replaced, which is always safe.
_CHECK_PATIENCE = 10.0


def shared_depth(first: Sequence[object], second: Sequence[object]) -> int:
    """How many ancestors two nodes have in common, given their chains from the session down."""
    return sum(one is other for one, other in zip(first, second, strict=False))


class Pools:
    def __init__(
        self,
        new_ranks: NewRanks,
        console: Console,
        narrator: Narrator,
        limits: Limits,
        lease: Lease | None = None,
        tell_session: Callable[[SessionNews], None] = lambda _: None,
        remember_files: Callable[[Iterable[str]], None] = lambda _: None,
        spares: Spares | None = None,
    ) -> None:
        self.new_ranks, self.console, self.narrator = new_ranks, console, narrator
        self._limits, self._lease = limits, lease
        self._tell_session, self._remember_files = tell_session, remember_files
        self.has_failed = False
        self._open: dict[Pool, Kind] = {}
        self._has_started: set[Kind] = set()
        self._cannot_start: dict[Kind, str] = {}
        self._unforkable: set[str] = set()
        self._aftermath = Aftermath()
        self._spares = spares
        self._latest_kind: Kind | None = None
        # Of the next test, if it may have a spare.
        self._next_plan: Plan | None = None

    def take_aftermath(self) -> Aftermath:
        """All that has happened outside tests since the last call."""
        taken, self._aftermath = self._aftermath, Aftermath()
        return taken

    def note(self, heard: Aftermath) -> None:
        self._aftermath += heard

    @property
    def is_quiet(self) -> bool:
        """Whether nothing outside a test is yet to fail one."""
        return not self._aftermath.errors

    def limits_for(self, plan: Plan) -> Limits:
        return replace(self._limits, test_timeout=plan.timeout)

    def pool_for(self, plan: Plan, test: str) -> tuple[Pool | Verdict, float]:
        """Ranks of the plan's kind, or why there are none, and how long they took to start."""
        self._next_plan = None
        self._retire_after_deaths()
        if kept := self._kept_for(plan):
            return kept, 0
        # This may wait for other xdist workers, so it comes before the test's clocks start.
        self._reserve_devices(plan.kind)
        asked = self.new_ranks.hosts.now()
        started = self._start(plan.kind, self.limits_for(plan), test)
        return started, self.new_ranks.hosts.now() - asked

    def look_ahead(self, pool: Pool, now: Plan, plan: Plan | None) -> None:
        """A test has begun on these ranks, and the next one is likely to have this plan."""
        last, self._latest_kind, self._next_plan = self._latest_kind, now.kind, None
        if self._spares is None or plan is None or plan.skip or plan.error:
            return
        # Nothing tells what a test will launch, so only a series of launches is taken to go on.
        if plan.kind.is_worker and last != plan.kind:
            return
        self._next_plan = plan
        leaving = pool if now.isolate else None
        if self._kept_for(plan, but=leaving):
            return
        # Starting takes processor time, which a test with a short limit may need.
        if self.limits_for(now).deadline() > self.new_ranks.start_allowance(plan.kind):
            self._start_ahead(leaving)

    def _start_ahead(self, leaving: Pool | None) -> None:
        plan, spares = self._next_plan, self._spares
        if not (plan and spares and spares.can_start(plan.kind)) or self._unforkable:
            return
        if self._kept_for(plan, but=leaving) is None:
            pool = self._new_pool(plan.kind, self.limits_for(plan))
            spares.start(plan.kind, pool, self.console.streaming)

    def end_workers(
        self, pool: Pool, fate: Fate, limits: Limits, verdict: Verdict, ran: Sequence[RankRecord]
    ) -> tuple[Verdict, Sequence[RankRecord]]:
        """To their own harness, how they exit is part of the test."""
        earlier = self.take_aftermath()
        self.carry_out(pool, fate, limits)
        errors = self._aftermath.errors
        self._aftermath = earlier + replace(self._aftermath, errors=())
        if not errors:
            return verdict, ran
        exits = {r.rank: r.exited for r in pool.records if r.exited and r.exited.status}
        records = [replace(record, exited=exits.get(record.rank)) for record in ran]
        return replace(Verdict.of_teardown(errors), when="call"), records

    def announce(self, records: Sequence[RankRecord], deadline: float) -> None:
        self.console.interject(aftermath.waiting_notice(records, deadline, self.narrator))

    def _retirement(self, pool: Pool, limits: Limits, status: int = 0) -> Retirement:
        status = status or int(self.has_failed)
        return Retirement(pool, limits, self.narrator, self.announce, status)

    def leave_scopes(self, staying: Sequence[object]) -> None:
        """Have all ranks tear down what the next test, with these ancestors, does not share."""
        if self.must_leave_scopes(staying):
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
                self.carry_out(pool, fate, self._limits)

    def offer_devices(self) -> None:
        if self._lease and self._lease.devices and self._lease.is_wanted():
            self.dismiss("another worker needs the devices")
            self._lease.release()

    def dismiss(self, reason: str = "", which: Callable[[Kind], bool] = lambda _: True) -> None:
        self._retire_after_deaths()
        for pool, kind in list(self._open.items()):
            if which(kind):
                self.carry_out(pool, decide(pool.records, None, reason, kind.upkeep), self._limits)

    def close(self, is_interrupted: bool) -> None:
        try:
            if self._spares:
                self._spares.drop()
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

    def _kept_for(self, plan: Plan, but: Pool | None = None) -> Pool | None:
        kept = (pool for pool, kind in self._open.items() if kind == plan.kind and pool is not but)
        return None if plan.isolate else next(kept, None)

    def must_leave_scopes(self, staying: Sequence[object], but: Pool | None = None) -> bool:
        others = (pool for pool in self._open if pool is not but)
        return any(shared_depth(pool.scopes, staying) < len(pool.scopes) for pool in others)

    def _reserve_devices(self, kind: Kind) -> None:
        # Every world starts at the first device, where idle ranks keep a context and their memory.
        # In exclusive-process mode a GPU takes no second process at all.
        if self.new_ranks.holds_devices:
            self.dismiss("other ranks need the devices")
        if self._lease and len(self._lease.devices) < kind.size:
            self._lease.acquire(kind.size)

    def _new_pool(self, kind: Kind, limits: Limits) -> Pool:
        hosts = self.new_ranks.hosts
        return Pool(hosts, self.console, kind.size, limits, kind.may_die, self._tell_session)

    def _start(self, kind: Kind, limits: Limits, test: str) -> Pool | Verdict:
        """Ranks that are ready for a test, or the reason why there are none."""
        if first := self._cannot_start.get(kind):
            return Verdict.failure(f"ranks could not start; see {first}", "setup")
        new_ranks = self.new_ranks
        if new_ranks.obstacle:
            return Verdict.failure(new_ranks.obstacle, "setup")
        patience = limits.around_the_test().deadline()
        if self._spares and (
            spare := self._spares.take(kind, patience + new_ranks.start_allowance(kind))
        ):
            self._open[spare] = kind
            return spare
        if notice := new_ranks.replace_lost_host():
            self._aftermath += Aftermath(notices=(notice,))
        pool = self._new_pool(kind, limits)
        self._open[pool] = kind
        specs = new_ranks.specs(pool.id, kind, self._lease.devices if self._lease else None)
        patience += new_ranks.start_allowance(kind)
        if pool.start(specs, patience):
            self._has_started.add(kind)
            if self._spares:
                self._spares.note_start(kind, pool, specs)
            reasons = {rank: each.obstacle for rank, each in pool.loaded.items()}
            news = {r: why for r, why in reasons.items() if why and why not in self._unforkable}
            self._unforkable.update(news.values())
            self._aftermath += aftermath.of_unforkable(news)
            return pool
        verdict = judge_start(pool.records, patience, self.narrator)
        self.carry_out(pool, decide(pool.records, verdict), limits)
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
                self.carry_out(pool, decide(pool.records), self._limits)

    def carry_out(self, pool: Pool, fate: Fate, limits: Limits) -> None:
        if fate.action == "check":
            pool.begin(m.CheckBackend(new_run_id()), replace(limits, test_timeout=_CHECK_PATIENCE))
            fate = decide_after_check(pool.watch()[0].evidence, self._open[pool].upkeep)
        if fate.action != "keep":
            if fate.reason:
                self._start_ahead(leaving=pool)
            # To the last exit status, which can fail this test and so stop the run at it.
            heard = self._retirement(pool, limits).carry_out(fate)
            pool.close()
            self._remember_files(pool.overwritten)
            kind = self._open.pop(pool)
            # A worker that serves one launch ends as it would under its own harness.
            is_news = fate.reason and (kind.kept_for or not kind.is_worker)
            self._aftermath += heard + Aftermath(reasons=(fate.reason,) if is_news else ())
