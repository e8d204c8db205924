"""Carries out a fate: stops the ranks that are at work, hears their teardown, and ends them."""

from __future__ import annotations

from collections.abc import Collection

from pytest_distparallel.controller.pool import Pool, new_run_id
from pytest_distparallel.verdict import aftermath
from pytest_distparallel.verdict.activities import Narrator
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.fate import FAILED, Fate
from pytest_distparallel.verdict.waiting import Limits
from pytest_distparallel.wire import messages as m

# For a rank to notice an interrupt, and to tear down the fixtures of the test that it was in.
_INTERRUPT_PATIENCE = 0.4
_UNWIND_PATIENCE = 5.0
# For a teardown out of step, which a backend's own shutdown may never let end. It is short if the
# run is red already.
_LONE_PATIENCE = 30.0
_LONE_PATIENCE_WHEN_RED = 5.0
_EXIT_PATIENCE = 3.0
_KILL_PATIENCE = 10.0


def retire(pool: Pool, fate: Fate, limits: Limits, narrator: Narrator) -> Aftermath:
    heard = Aftermath()
    if fate.action == "kill":
        _kill(pool, pool.living)
    else:
        if not fate.in_step:
            heard = _tear_down_alone(pool, fate.reason == FAILED, narrator)
        elif pool.scopes:
            pool.begin(m.LeaveScopes(new_run_id(), 0), limits.around_the_test())
            run, ending = pool.watch()
            heard = aftermath.of_teardown(run.evidence, ending, narrator)
            heard += _interrupt(pool, narrator)[0]
        heard += _stop(pool, limits, narrator)
    pool.close()
    return heard


def retire_at_once(pool: Pool, limits: Limits, patience: float) -> None:
    """After Ctrl-C. The ranks tear down what they can in the time."""
    pool.end([r.rank for r in pool.records if r.is_busy], kill=False)
    pool.tell(pool.living, m.BreakOff())
    pool.begin(m.Stop(new_run_id()), limits)
    pool.wait_until(lambda: not pool.living, patience)
    _kill(pool, pool.living)
    pool.close()


def _tear_down_alone(pool: Pool, is_red: bool, narrator: Narrator) -> Aftermath:
    holders = {r.rank for r in pool.run.evidence if r.holds_fixtures and not r.exited}
    heard, unfinished = _interrupt(pool, narrator)
    unfinished |= holders - pool.living
    pool.forget_the_dead()
    patience = _LONE_PATIENCE_WHEN_RED if is_red else _LONE_PATIENCE
    pool.begin(m.LeaveScopes(new_run_id(), 0, alone=True), Limits(patience))
    records = pool.watch()[0].evidence
    _kill(pool, [record.rank for record in pool.records if record.is_busy])
    unfinished |= aftermath.broken_teardowns(records) | {r.rank for r in records if r.is_busy}
    heard += aftermath.of_lone_teardown(records, narrator)
    return heard if is_red else heard + aftermath.of_unfinished_teardown(unfinished)


def _interrupt(pool: Pool, narrator: Narrator) -> tuple[Aftermath, set[int]]:
    """Bring the ranks that are at work to rest. Also returns those whose teardown broke off."""

    def busy() -> list[int]:
        return [record.rank for record in pool.records if record.is_busy]

    before, interrupted = pool.run.evidence, busy()
    pool.end(interrupted, kill=False)
    pool.tell(interrupted, m.BreakOff())
    pool.wait_until(lambda: not busy(), _INTERRUPT_PATIENCE)
    # A rank that has not noticed, and has no wider fixture, is not worth the wait.
    deaf = {r.rank for r in pool.records if r.is_busy and not (r.is_unwinding or r.holds_fixtures)}
    _kill(pool, deaf)
    pool.wait_until(lambda: not busy(), _UNWIND_PATIENCE)
    _kill(pool, overdue := set(busy()))
    news = aftermath.news_since_interruption(before, pool.records, deaf | overdue, pool.run.late)
    lost = aftermath.lost_teardowns(before, deaf, pool.run.late) | aftermath.broken_teardowns(news)
    return aftermath.of_lone_teardown(news, narrator), lost | overdue


def _stop(pool: Pool, limits: Limits, narrator: Narrator) -> Aftermath:
    pool.forget_the_dead()
    pool.begin(m.Stop(new_run_id()), limits)
    pool.wait_until(lambda: not pool.living, _EXIT_PATIENCE)
    _kill(pool, overdue := pool.living)
    return aftermath.of_exit(pool.records, overdue, _EXIT_PATIENCE, narrator)


def _kill(pool: Pool, ranks: Collection[int]) -> None:
    pool.end(ranks, kill=True)
    pool.wait_until(lambda: pool.living.isdisjoint(ranks), _KILL_PATIENCE)
