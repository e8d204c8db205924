"""Keeps one pool of ranks for each kind of test, and replaces those that cannot be trusted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.hosts import Hosts
from pytest_distparallel.controller.leases import Lease
from pytest_distparallel.controller.placement import Placement
from pytest_distparallel.controller.planning import Kind, Plan
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.controller.runs import Limits, watch
from pytest_distparallel.verdict.activities import Narrator
from pytest_distparallel.verdict.judging import Verdict, judge, judge_start
from pytest_distparallel.verdict.pairing import unpaired_lanes
from pytest_distparallel.verdict.wording import describe_exit
from pytest_distparallel.wire.messages import CheckBackend, LeaveScopes

# For a rank that has only to exit, and for one that must tear its fixtures down first.
_EXIT_PATIENCE = 3.0
_TEARDOWN_PATIENCE = 5.0
# For all ranks together, after Ctrl-C.
_HURRIED_PATIENCE = 0.8
# For one small collective. Ranks that take longer are replaced, which is always safe.
_CHECK_PATIENCE = 10.0


def shared_depth(first: Sequence[object], second: Sequence[object]) -> int:
    """How many ancestors two nodes have in common, given their chains from the session down."""
    return sum(one is other for one, other in zip(first, second, strict=False))


class Pools:
    def __init__(
        self,
        hosts: Hosts,
        console: Console,
        placement: Placement,
        narrator: Narrator,
        hold_devices: bool,
        lease: Lease | None,
        start_allowance: Callable[[int], float],
        warn: Callable[[str], None],
    ) -> None:
        self._hosts, self._console, self._placement = hosts, console, placement
        self._narrator, self._lease, self._warn = narrator, lease, warn
        self._hold_devices, self._start_allowance = hold_devices, start_allowance
        self._reused: dict[Kind, Pool] = {}
        self._open: list[Pool] = []
        self._has_started: set[Kind] = set()
        self._cannot_start: dict[Kind, str] = {}

    def reserve_devices(self, plan: Plan, limits: Limits) -> Verdict | None:
        """May wait for other xdist workers, so it comes before any of the test's clocks start."""
        if not self._hold_devices or (not plan.isolate and plan.kind in self._reused):
            return None
        # Every world starts at the first device, where idle ranks keep a context and their memory.
        problem = self._vacate(limits)
        if self._lease and len(self._lease.devices) < plan.kind.size:
            self._lease.acquire(plan.kind.size)
        return problem

    def offer_devices(self, limits: Limits) -> Verdict | None:
        if not (self._lease and self._lease.devices and self._lease.is_wanted()):
            return None
        problem = self._vacate(limits)
        self._lease.release()
        return problem

    def _vacate(self, limits: Limits) -> Verdict | None:
        self.drop_dead()
        problems = [self.retire_in_order(pool, limits) for pool in list(self._open)]
        return next(filter(None, problems), None)

    def take(self, plan: Plan, limits: Limits, test: str) -> Pool | Verdict:
        """Ranks that are ready for a test, or the reason why there are none."""
        kind = plan.kind
        if not plan.isolate and kind in self._reused:
            return self._reused[kind]
        if first := self._cannot_start.get(kind):
            return Verdict.failure(f"ranks could not start; see {first}", "setup")
        pool = Pool(self._hosts, self._console, kind.size)
        self._open.append(pool)
        machines = [self._hosts.machine_of(rank) for rank in range(kind.size)]
        leased = self._lease.devices if self._lease else None
        specs = self._placement.specs(pool.id, kind, machines, leased)
        patience = limits.deadline() + self._start_allowance(kind.size)
        if pool.start(specs, patience):
            self._has_started.add(kind)
            if not plan.isolate:
                self._reused[kind] = pool
            return pool
        pool.locate_start_failure()
        verdict = judge_start(pool.records, patience, self._narrator)
        self.retire(pool)
        # Ranks that have started before get a second chance.
        if kind not in self._has_started:
            self._cannot_start[kind] = test
        self._has_started.discard(kind)
        return verdict

    def drop_dead(self) -> None:
        self._hosts.catch_up()
        for pool in list(self._open):
            if dead := [(r.rank, r.exited.status) for r in pool.records if r.exited]:
                rank, status = dead[0]
                how = "its host was lost" if status is None else describe_exit(status)
                self._warn(f"rank {rank} died between tests ({how}); the ranks were replaced")
                self.retire(pool)

    def leave_scopes(self, staying: Sequence[object], limits: Limits) -> Verdict | None:
        """Have all ranks tear down what the next test, with these ancestors, does not share."""
        problem = None
        for pool in list(self._open):
            keep = shared_depth(pool.scopes, staying)
            if keep < len(pool.scopes):
                self.drop_dead()
                if pool in self._open:
                    problem = self._tear_down(pool, keep, limits) or problem
                if pool in self._open and is_spoiled(pool):
                    problem = self.retire_in_order(pool, limits) or problem
        return problem

    def _tear_down(self, pool: Pool, keep: int, limits: Limits) -> Verdict | None:
        pool.scopes = pool.scopes[:keep]
        pool.begin(LeaveScopes(keep))
        verdict = judge(pool.records, watch(pool, limits), self._narrator, must_call=False)
        if verdict.healthy:
            return None
        self.retire(pool)
        return Verdict("failed", "teardown", verdict.longrepr, fault=verdict.fault, healthy=False)

    def backend_fault(self, pool: Pool, limits: Limits) -> str | None:
        """For ranks that finished a test in step: what a refusal in it has left broken."""
        if not any(record.finished and record.finished.refused for record in pool.records):
            return None
        # NCCL, for one, can refuse a call inside a batch that it then never closes.
        pool.begin(CheckBackend())
        watch(pool, replace(limits, test_timeout=_CHECK_PATIENCE))
        if not is_in_step(pool):
            self.retire(pool)
        elif not is_spoiled(pool):
            return None
        return "a refusal left the backend unusable"

    def retire_in_order(self, pool: Pool, limits: Limits) -> Verdict | None:
        """End healthy ranks, whose teardown has the usual deadline and is reported as usual."""
        problem = self._tear_down(pool, 0, limits) if pool.scopes and pool in self._open else None
        if pool in self._open:
            self.retire(pool)
        return problem

    def retire(self, pool: Pool, patience: float | None = None) -> None:
        self._open.remove(pool)
        self._reused = {kind: other for kind, other in self._reused.items() if other is not pool}
        usual = _TEARDOWN_PATIENCE if pool.scopes else _EXIT_PATIENCE
        for problem in pool.retire(patience or usual):
            self._warn(problem)

    def release(self, kept_for: str) -> None:
        for kind, pool in list(self._reused.items()):
            if kind.kept_for == kept_for:
                self.retire(pool)

    def close(self, hurry: bool) -> None:
        patience = _HURRIED_PATIENCE / len(self._open) if hurry and self._open else None
        for pool in list(self._open):
            self.retire(pool, patience)
        if self._lease:
            self._lease.close()


def is_in_step(pool: Pool) -> bool:
    """Whether every rank finished, and they could go on communicating."""
    tallies = {r.rank: r.finished.tally for r in pool.records if r.finished and not r.exited}
    if len(tallies) < pool.size or not all(tally.comparable for tally in tallies.values()):
        return False
    return len({tuple(t.step) for t in tallies.values()}) == 1 and not unpaired_lanes(tallies)


def is_spoiled(pool: Pool) -> bool:
    """Whether ranks that all passed are nevertheless unfit for another test."""
    return not is_in_step(pool) or any(r.finished and r.finished.spoiled for r in pool.records)
