"""Every rank is accounted for: the controller's own loops, on simulated ranks and a fake clock.

For a long run: CASES=100000 pytest tests/controller/test_accounting.py -n2
"""

import os
import random
from collections import Counter
from dataclasses import replace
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
SCOPES = ["session", "class"]


def work(name, plan, late=None):
    return Work(name, plan, RunTest(new_run_id(), name, None, 2, "", DEADLINE), SCOPES, late)


def attempt_of(work, scheduler):
    ran = scheduler.run(work)
    return scheduler.keep_or_retire(ran, judge_run(ran, scheduler.pools.narrator))


def play(case, draw, stall):
    """Run the case, then a test that passes, then end the session."""
    hosts = SimulatedHosts(case.scripts, draw)
    console = SimpleNamespace(streaming=False, take=dict, interject=len)
    limits = Limits(DEADLINE, stall)
    scheduler = Scheduler(Pools(new_ranks_of(hosts), console, Narrator("/"), limits))
    attempt = attempt_of(
        work("case", Plan(Kind(3), case.isolate), expectation(case.late)), scheduler
    )
    heard = scheduler.pools.take_aftermath()
    following = attempt_of(work("next", Plan(Kind(3))), scheduler)
    scheduler.pools.leave_scopes(())
    scheduler.pools.close(is_interrupted=False)
    return hosts, attempt, following, heard, heard + scheduler.pools.take_aftermath()


def check(case, draw):
    stall = draw.choice([0.1, 0.1, 1, None])
    hosts, attempt, following, heard_at_once, heard = play(case, draw, stall)
    outcome, expected = attempt.verdict.outcome, endings.outcome_of(case)
    ranks = list(next(iter(hosts.pools.values())).values())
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
        assert bool(heard.errors) == any(r.wider_teardown in ("raises", "crashes") for r in ranks)
    assert bool(at_exit) == any(rank.last_words == "crash" for rank in ranks)

    # Ranks run again only after a clean test, their replacement has a reason, and none is left.
    assert following.verdict.outcome == "passed"
    is_replaced = len(hosts.pools) > 1
    assert is_replaced == (attempt.verdict.fault is not None or case.isolate)
    assert is_replaced == bool(heard_at_once.reasons)
    assert not any(rank.is_alive for pool in hosts.pools.values() for rank in pool.values())
    return expected


@pytest.mark.parametrize("part", range(PARTS))
def test_the_rules_hold(part):
    outcomes = Counter()
    for seed in range(part, CASES, PARTS):
        case = endings.generate(seed)
        try:
            outcomes[check(case, random.Random(-seed))] += 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {case}") from error
    print(outcomes)
    assert len(outcomes) == 7


def test_a_verdict_does_not_depend_on_timing():
    for seed in range(CASES // 100):
        case = endings.generate(seed)
        attempts = [play(case, random.Random(timing), 0.1)[1] for timing in range(10)]
        outcomes = {attempt.verdict.outcome for attempt in attempts}
        # There the backend decides whether the error is the test's or its teardown's.
        assert len(outcomes) == 1 or endings.outcome_of(case) == "red", f"seed {seed}: {case}"
