"""Every rank is accounted for: the controller's own loops, on simulated ranks and a fake clock.

For a long run: CASES=100000 pytest tests/controller/test_accounting.py -n2
"""

import os
import random
from collections import Counter, deque
from dataclasses import replace
from itertools import starmap, takewhile
from types import SimpleNamespace

import endings
import pytest
from simulated_ranks import DEADLINE, SimulatedHosts, expectation, new_ranks_of

from pytest_distparallel.controller.dispatch import judge_run
from pytest_distparallel.controller.plan import Kind, Plan
from pytest_distparallel.controller.pool import new_run_id
from pytest_distparallel.controller.pools import Pools
from pytest_distparallel.controller.schedule import Scheduler
from pytest_distparallel.controller.work import Work
from pytest_distparallel.protocol.messages import RunTest
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.waiting import Limits

CASES = int(os.environ.get("CASES", 3000))
PARTS = 4
AFTER = ["after0", "after1", "after2"]
SCOPES = ["session", "class"]


def work(name, plan, late=None):
    return Work(name, plan, RunTest(new_run_id(), name, None, 2, "", DEADLINE), SCOPES, late)


class Session:
    """Runs tests as the dispatcher does. With `has_windows`, all that are plain may follow."""

    def __init__(self, case, draw, stall, has_windows):
        self.hosts, self._draw = SimulatedHosts(case.scripts, draw), draw
        console = SimpleNamespace(streaming=False, take=dict, interject=len)
        self.pools = Pools(
            new_ranks_of(self.hosts), console, Narrator("/"), Limits(DEADLINE, stall)
        )
        self._scheduler, self._has_windows = Scheduler(self.pools), has_windows
        plain = Plan(Kind(3))
        self.before = [f"before{number}" for number in range(draw.choice([0, 0, 1, 3, 40]))]
        self._coming = deque(
            [
                *((name, plain, None) for name in self.before),
                ("case", Plan(Kind(3), case.isolate), expectation(case.late)),
                *((name, plain, None) for name in AFTER),
            ]
        )

    def run_next(self):
        def is_plain(test):
            return self._has_windows and not (test[1].isolate or test[2])

        test, scheduler = self._coming.popleft(), self._scheduler
        followers = list(takewhile(is_plain, self._coming)) if is_plain(test) else []
        ran = scheduler.run(scheduler.begun or work(*test), lambda _: starmap(work, followers))
        assert ran.work.name == test[0]
        attempt = scheduler.keep_or_retire(ran, judge_run(ran, self.pools.narrator))
        if scheduler.begun:
            assert attempt.verdict.outcome == "passed"
            # Reporting takes time, in which the ranks may get far.
            self.hosts.pass_time(self._draw.choice([0, 0, 0, 0.001, 0.02, 2]))
        return attempt


def play(case, draw, stall, has_windows=True):
    """Run tests that pass, the case, and more that pass. Then end the session."""
    session = Session(case, draw, stall, has_windows)
    pools = session.pools
    assert all(session.run_next().verdict.outcome == "passed" for _ in session.before)
    attempt = session.run_next()
    heard = pools.take_aftermath()
    # This is where -x, --maxfail and a rerun act.
    if attempt.verdict.outcome != "passed" or heard.errors:
        session.hosts.pass_time(1)
        assert session.hosts.begun[-1] == "case"
    assert all(session.run_next().verdict.outcome == "passed" for _ in AFTER)
    pools.leave_scopes(())
    pools.close(is_interrupted=False)
    assert session.hosts.begun == [*session.before, "case", *AFTER]
    return session.hosts, attempt, heard, heard + pools.take_aftermath()


def check(case, draw, has_windows):
    stall = draw.choice([0.1, 0.1, 1, None])
    hosts, attempt, heard_at_once, heard = play(case, draw, stall, has_windows)
    outcome, expected = attempt.verdict.outcome, endings.outcome_of(case)
    (ranks,) = (list(pool.values()) for pool in hosts.pools.values() if "case" in pool[0].tests)
    at_exit = [error for error in heard.errors if "while shutting down" in str(error.longrepr)]
    heard = replace(heard, errors=tuple(error for error in heard.errors if error not in at_exit))
    errors = str([error.longrepr for error in heard.errors])
    unfinished = " ".join(heard.notices)

    # Rules 1, 2, 3 and 6. The expected outcome knows nothing of delays, orders or suspensions.
    if expected != "red":
        assert outcome == expected
    elif hosts.is_like_gloo:
        assert outcome == "failed" or heard.errors
    is_green = outcome != "failed" and not heard.errors

    # Rule 2: a rank at work is cut short only if nothing that it goes on to do could matter.
    for rank in ranks:
        if is_green and rank.was_interrupted_at_work and rank.script.ending != "hang":
            assert all(endings.is_excused(case, other, "fail") for other in endings.RANKS)
            assert not rank.script.wider
    # Only a hang waits for the deadline, unless the diagnosis of deadlocks is off.
    if stall and not any(script.ending == "hang" for script in case.scripts):
        assert "timeout" not in str(attempt.verdict.longrepr)

    # Rule 4, and that nothing else is taken for an error.
    for rank in ranks:
        if rank.wider_teardown == "raises":
            assert f"leak on {rank.rank}" in errors
        elif rank.wider_teardown == "crashes":
            assert "SIGABRT" in errors
        elif is_green and rank.script.wider and rank.rank in endings.survivors(case):
            if rank.wider_teardown in (None, "refused"):
                assert "could not finish tearing down" in unfinished
            assert rank.wider_teardown or not hosts.is_like_gloo
    if outcome != "failed" and expected != "red":
        is_broken = any(r.wider_teardown in ("raises", "crashes") for r in ranks)
        assert bool(heard.errors) == (is_broken or any(r.hung_after_interrupt for r in ranks))
    assert bool(at_exit) == any(rank.last_words == "crash" for rank in ranks)

    # Ranks run again only after a clean test, their replacement has a reason, and none is left.
    is_replaced = "after0" not in ranks[0].tests
    assert is_replaced == (attempt.verdict.fault is not None or case.isolate)
    assert is_replaced == bool(heard_at_once.reasons)
    assert not any(rank.is_alive for pool in hosts.pools.values() for rank in pool.values())
    return expected, hosts.went_on


@pytest.mark.parametrize("part", range(PARTS))
def test_the_rules_hold(part):
    outcomes, went_on = Counter(), Counter()
    for seed in range(part, CASES, PARTS):
        case = endings.generate(seed)
        try:
            outcome, times = check(case, random.Random(-seed), has_windows := seed % 3 > 0)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {case}") from error
        outcomes[outcome] += 1
        went_on[has_windows] += times
    print(outcomes)
    assert len(outcomes) == 7
    assert went_on[True] > outcomes.total() and not went_on[False]


def test_a_verdict_does_not_depend_on_timing_or_on_the_window():
    for seed in range(CASES // 100):
        case = endings.generate(seed)
        attempts = [play(case, random.Random(n), 0.1, n % 2)[1] for n in range(10)]
        outcomes = {attempt.verdict.outcome for attempt in attempts}
        # There the backend decides whether the error is the test's or its teardown's.
        assert len(outcomes) == 1 or endings.outcome_of(case) == "red", f"seed {seed}: {case}"
