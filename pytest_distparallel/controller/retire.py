"""Carries out a fate: stops the ranks that are at work, hears their teardown, and ends them.

Ranks that all finished, with calls that pair up, tear down together. Otherwise those in a test's
body get SIGINT, and their waits are broken off. Each then tears down alone with its calls refused,
since those could pair with the wrong ones and give wrong numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from pytest_distparallel.controller.pool import Pool, new_run_id
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.verdict import aftermath, teardown
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.fate import Fate
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.waiting import Limits

# For a rank to notice an interrupt, or to answer a probe.
_INTERRUPT_PATIENCE = 0.4
# For ranks that show no sign of being at work.
_IDLE_PATIENCE = 5.0
# For ranks whose devices are proved to wait in vain.
_DEVICE_PATIENCE = 0.75
_PROBE_INTERVAL = 0.25
_KILL_PATIENCE = 10.0

Records = Sequence[RankRecord]


def _patience_with(idle: Records, living: Records) -> float:
    return _DEVICE_PATIENCE if teardown.are_stuck_on_devices(idle, living) else _IDLE_PATIENCE


@dataclass
class Retirement:
    pool: Pool
    limits: Limits
    narrator: Narrator
    # Tells the user who is waited for.
    announce: Callable[[Records, float], None]
    # The run's exit status so far.
    status: int
    # Whether the last wait ended since no rank was at work.
    _is_stuck: bool = False

    def carry_out(self, fate: Fate) -> Aftermath:
        if fate.action == "kill":
            self._kill(self.pool.living)
            return Aftermath()
        return self._tear_down(fate.in_step) + self._stop(alone=not fate.in_step)

    def after_ctrl_c(self) -> Aftermath:
        """Wherever the ranks were. Those that stop in step may still communicate."""
        pool = self.pool
        if not all(record.ready for record in pool.records):
            return self.carry_out(Fate("kill"))
        if isinstance(pool.order, m.Stop):
            return self._await_exit(pool.order.alone)
        if not pool.order.run:
            return self.carry_out(Fate("drain"))
        before = pool.run.evidence
        pool.end(self._busy(), kill=False)
        pool.wait_until(lambda: not self._busy(lambda r: r.exit_request), _INTERRUPT_PATIENCE)
        self._locate(self._busy())
        heard = Aftermath()
        if in_step := len(pool.living) == pool.size and teardown.stopped_in_step(pool.records):
            pool.tell(self._busy(), m.Unwind(alone=False))
            heard = self._cut(self._wait(self._busy, alone=False))
            news = aftermath.news_since_interruption(before, pool.records, (), pool.run.late)
            heard += aftermath.of_lone_teardown(news, self.narrator)
            in_step = not self._busy() and teardown.stopped_in_step(pool.records)
        return heard + self.carry_out(Fate("drain", in_step=in_step))

    def cut_at_once(self) -> Aftermath:
        """After a second Ctrl-C."""
        pool = self.pool
        return self._cut([r for r in pool.records if r.rank in pool.living], "a second Ctrl-C")

    def _busy(self, unless: Callable[[RankRecord], object] = lambda _: False) -> list[int]:
        return [r.rank for r in self.pool.records if r.is_busy and not unless(r)]

    @property
    def _deadline(self) -> float:
        return self.limits.around_the_test().deadline()

    def _tear_down(self, in_step: bool) -> Aftermath:
        pool = self.pool
        if not in_step:
            return self._tear_down_alone()
        if not pool.scopes:
            return Aftermath()
        pool.begin(m.LeaveScopes(new_run_id(), 0), self.limits.around_the_test())
        run, ending = pool.watch(on_teardown=lambda ranks: self.announce(ranks, self._deadline))
        return aftermath.of_teardown(run.evidence, ending, self.narrator) + self._interrupt()[0]

    def _tear_down_alone(self) -> Aftermath:
        pool = self.pool
        holders = {r.rank for r in pool.run.evidence if r.holds_fixtures and not r.exited}
        heard, unfinished = self._interrupt()
        unfinished |= holders - pool.living
        pool.forget_the_dead()
        pool.begin(m.LeaveScopes(new_run_id(), 0, alone=True), self.limits)
        overdue = self._wait(self._busy, alone=True)
        records = pool.records
        heard += self._cut(overdue)
        unfinished |= aftermath.broken_teardowns(records) | set(stuck := self._busy())
        self._kill(stuck)
        heard += aftermath.of_lone_teardown(records, self.narrator)
        return heard + aftermath.of_unfinished_teardown(unfinished)

    def _interrupt(self) -> tuple[Aftermath, set[int]]:
        """Bring the ranks that are at work to rest. Also returns those whose teardown broke off."""
        pool, run = self.pool, self.pool.run
        before, is_late = run.evidence, bool(run.ending and run.ending.kind == "deadline")
        # A second interrupt would cut the test's own `finally`.
        pool.end(self._busy(lambda record: record.is_interrupted), kill=False)
        for record in (record for record in run.records if record.is_busy):
            pool.tell([record.rank], m.BreakOff(cuts_teardown=is_late and record.is_unwinding))
        pool.tell(self._busy(), m.Unwind(alone=True))
        pool.wait_until(lambda: not self._busy(), _INTERRUPT_PATIENCE)

        is_test = isinstance(run.order, m.RunTest)
        unwinding = self._busy(lambda record: is_test and not record.is_unwinding)

        def is_at_work(record: RankRecord) -> bool:
            if record.rank in unwinding or record.is_unwinding:
                return not (record.position and record.position.blocked)
            return not is_late and teardown.is_computing(record.position)

        # A rank that has not noticed, and has no wider fixture, is not worth the wait.
        self._locate(self._busy(lambda r: r.is_unwinding))
        deaf = set(self._busy(lambda r: r.is_unwinding or r.holds_fixtures or is_at_work(r)))
        self._kill(deaf)
        overdue = self._wait(self._busy, alone=True, is_at_work=is_at_work)
        stuck = set(self._busy()) - {record.rank for record in overdue}
        self._kill(stuck)
        heard, killed = self._cut(overdue), deaf | stuck | {record.rank for record in overdue}
        news = aftermath.news_since_interruption(before, pool.records, killed, run.late)
        lost = aftermath.lost_teardowns(before, deaf, run.late) | aftermath.broken_teardowns(news)
        return heard + aftermath.of_lone_teardown(news, self.narrator), lost | stuck

    def _stop(self, alone: bool) -> Aftermath:
        self.pool.forget_the_dead()
        alone |= len(self.pool.living) < self.pool.size
        self.pool.begin(m.Stop(new_run_id(), self.status, alone), self.limits)
        return self._await_exit(alone)

    def _await_exit(self, alone: bool) -> Aftermath:
        pool = self.pool

        def users_of_the_store() -> list[int]:
            return [r.rank for r in pool.records if not (r.exited or r.has_let_go)]

        overdue = self._wait(users_of_the_store, alone=True)
        pool.tell(pool.living & {0}, m.Release())
        if overdue:
            pool.wait_until(lambda: 0 not in pool.living, _IDLE_PATIENCE)
        else:
            self._wait(lambda: sorted(pool.living), alone)
        left = [record for record in pool.records if record.rank in pool.living]
        heard = self._cut(left, None if overdue or not self._is_stuck else "nothing could end it")
        return heard + aftermath.of_exit(pool.records, [r.rank for r in left], self.narrator)

    def _wait(
        self,
        pending: Callable[[], list[int]],
        alone: bool,
        is_at_work: Callable[[RankRecord], bool] = lambda _: True,
    ) -> Records:
        """Until no rank is pending, or none is at work. Returns those at work at the deadline."""
        pool, waited, worked, announced = self.pool, 0.0, 0.0, False
        self._is_stuck = False
        pool.wait_until(lambda: not pending(), _PROBE_INTERVAL)
        while pending():
            # A thread that wakes while Python is being finalised can abort the process.
            pool.probe(pool.living - {r.rank for r in pool.records if r.has_let_go})
            pool.wait_until(lambda: not pending(), _PROBE_INTERVAL)
            if pool.serve_debuggers():
                continue
            waited += _PROBE_INTERVAL
            living = [record for record in pool.records if record.rank in pool.living]
            records = [record for record in living if record.rank in pending()]
            if any(map(is_at_work, records)) and not teardown.are_stuck(records, living, alone):
                worked = waited
            elif records and waited - worked >= _patience_with(records, living):
                self._is_stuck = True
                return ()
            if waited >= self._deadline and worked == waited:
                return records
            # The notice names the deadline, for which only ranks at work are waited.
            if records and worked == waited >= teardown.NOTICE_AFTER and not announced:
                announced = True
                self.announce(records, self._deadline)
        return ()

    def _locate(self, ranks: Collection[int]) -> None:
        pool = self.pool
        pool.forget_positions(ranks)
        pool.probe(ranks)
        pool.wait_until(
            lambda: all(r.position or r.exited for r in pool.records if r.rank in ranks),
            _INTERRUPT_PATIENCE,
        )

    def _cut(self, records: Records, why: str | None = None) -> Aftermath:
        self._kill([record.rank for record in records])
        why = why or f"the deadline of {self._deadline:g} s had passed"
        return aftermath.of_cuts([replace(r, exited=None) for r in records], why, self.narrator)

    def _kill(self, ranks: Collection[int]) -> None:
        pool = self.pool
        pool.end(ranks, kill=True)
        pool.wait_until(lambda: pool.living.isdisjoint(ranks), _KILL_PATIENCE)
