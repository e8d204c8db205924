"""When the wait for a run ends, on a clock that the test moves."""

from dataclasses import replace

import pytest
from sample_records import ANY, CRASH, DONE, FAIL, NAMED, PASS, XFAIL, barrier, records, waiting_in

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.verdict.waiting import QUIET_PATIENCE, Clock, Limits, Run, step

RUN = 7
RUNNING = m.Position(1, "call", False, detailed=True)
IDLE = m.Position(1, "finished", True, detailed=True)
BLOCKED = waiting_in(barrier(0, 1))


def begin(**limits):
    order = m.RunTest(RUN, "test", None, 0, "", 60)
    return Run(order, records([], []), Limits(60, **{"stall": 1} | limits), Clock(0, 0))


def wait(run, said, answers):
    """Step until the run is over. Each rank says all at the start, and always answers alike."""
    events = [m.FromRank(1, rank, RUN, each) for rank, all in enumerate(said) for each in all]
    now = 0
    while not (taken := step(run, events, now)).is_over:
        run = taken.run
        events = [
            m.FromRank(1, rank, RUN, replace(answers[rank], detailed=taken.detailed))
            for rank in taken.probe
        ]
        now = now + 0.001 if events else run.clock.wake_at
    return taken.run.ending.kind, now


# What rank 0 and rank 1 say, where rank 1 is, and how and about when the wait ends.
@pytest.mark.parametrize(
    ("first", "second", "position", "kind", "seconds"),
    [
        ([PASS, DONE], [PASS, DONE], IDLE, "finished", 0),
        ([PASS, DONE], [], RUNNING, "deadline", 60),
        ([PASS, DONE], [m.TimeLimit(9)], RUNNING, "deadline", 9),
        ([PASS, DONE], [], BLOCKED, "deadlock", 1.3),
        ([FAIL, DONE], [], RUNNING, "settled", 1.3),
        ([FAIL, DONE], [m.Raised()], RUNNING, "settled", 5),
        ([FAIL, DONE], [], BLOCKED, "settled", 0.1),
        ([CRASH], [], RUNNING, "settled", 1.3),
        ([XFAIL, DONE], [], RUNNING, "deadline", 60),
        ([XFAIL, DONE], [], BLOCKED, "deadlock", 0.1),
        ([NAMED, XFAIL, DONE], [NAMED], RUNNING, "deadline", 60),
        ([ANY, XFAIL, DONE], [], RUNNING, "deadline", 60),
        ([ANY, XFAIL, DONE], [ANY], RUNNING, "settled", 1.3),
        ([ANY, XFAIL, DONE], [ANY, m.Holding(True)], RUNNING, "deadline", 60),
        ([m.ExitRequested("bye", 0)], [], RUNNING, "exit", 0),
    ],
)
def test_ending(first, second, position, kind, seconds):
    assert wait(begin(), [first, second], [IDLE, position]) == (
        kind,
        pytest.approx(seconds, abs=0.25),
    )


ASLEEP = replace(RUNNING, is_asleep=True)


def first_notice(answers_at):
    """When the user is told of a standstill, if before the deadline."""
    run, events, now = begin(), [], 0
    while not (taken := step(run, events, now)).is_over:
        if taken.notice:
            return now
        run = taken.run
        answers = [(rank, answers_at(now)[rank]) for rank in taken.probe]
        events = [
            m.FromRank(1, rank, RUN, replace(answer, detailed=taken.detailed))
            for rank, answer in answers
            if answer
        ]
        now = now + 0.001 if events else run.clock.wake_at
    assert taken.run.ending.kind == "deadline"
    return None


@pytest.mark.parametrize("peer", [BLOCKED, ASLEEP], ids=["in a collective", "at a lock"])
@pytest.mark.parametrize("parent", [ASLEEP, RUNNING], ids=["waits", "polls"])
@pytest.mark.parametrize("load", [0.05, 1, 16])
def test_a_busy_child_is_progress_for_its_rank_and_the_peers(load, parent, peer):
    assert first_notice(lambda _: [replace(parent, child_load=load), peer]) is None


@pytest.mark.parametrize("peer", [BLOCKED, ASLEEP], ids=["in a collective", "at a lock"])
@pytest.mark.parametrize("load", [0, 0.01])
def test_a_child_that_sleeps_or_polls_is_no_progress(load, peer):
    told_at = first_notice(lambda _: [replace(ASLEEP, child_load=load), peer])
    assert told_at == pytest.approx(QUIET_PATIENCE + 1, abs=1)


def test_children_may_come_and_go():
    assert first_notice(lambda now: [replace(ASLEEP, child_load=now % 9 < 1), BLOCKED]) is None


@pytest.mark.parametrize("afterwards", [ASLEEP, None], ids=["asleep", "silent"])
def test_a_standstill_after_a_childs_work_is_told(afterwards):
    working = replace(ASLEEP, child_load=1)
    told_at = first_notice(lambda now: [working if now < 25 else afterwards, BLOCKED])
    assert 25 + QUIET_PATIENCE <= told_at <= 25 + 2 * QUIET_PATIENCE + 2


@pytest.mark.parametrize("stall", [1, 30])
def test_a_busy_child_does_not_delay_a_proof(stall):
    def ending(load):
        answers = [replace(position, child_load=load) for position in (IDLE, BLOCKED)]
        return wait(begin(stall=stall), [[PASS, DONE], []], answers)

    assert ending(1) == ending(0)
    assert ending(1)[0] == "deadlock"


def test_without_diagnosis_a_deadlock_meets_the_deadline():
    assert wait(begin(stall=None), [[PASS, DONE], []], [IDLE, BLOCKED])[0] == "deadline"


def test_time_away_is_charged_to_nobody():
    run = step(begin(), [], 0).run
    taken = step(run, [], 10_000)
    assert taken.run.ending is None
    assert taken.run.clock.elapsed == run.clock.wake_at


def test_what_was_said_in_an_earlier_run_is_not_heard_but_a_death_is():
    events = [m.FromRank(1, 0, RUN - 1, DONE), m.FromRank(1, 1, RUN - 1, CRASH)]
    first, second = step(begin(), events, 0).run.records
    assert first.is_busy
    assert second.exited


def test_a_short_timeout_is_the_tests_alone():
    assert Limits(300, test_timeout=1).around_the_test().deadline() == 300
    assert Limits(300, test_timeout=1, run_timeout=20).around_the_test().deadline() == 20
    assert Limits(300, test_timeout=900).around_the_test().deadline() == 900


def test_the_stack_of_a_rank_that_the_signal_woke_is_still_awaited():
    taken = step(begin(), [m.FromRank(1, 0, RUN, DONE)], 0)
    while not taken.dump_stacks:
        answers = [m.FromRank(1, 0, RUN, IDLE)] * (0 in taken.probe)
        taken = step(taken.run, answers, taken.run.clock.wake_at)
    now = taken.run.clock.wake_at
    taken = step(taken.run, [m.FromRank(1, 1, RUN, DONE), m.FromRank(1, 1, RUN, IDLE)], now)
    assert not taken.is_over
    taken = step(taken.run, [m.FromRank(1, 1, RUN, m.Stack([], False))], now)
    assert (taken.is_over, taken.run.ending.kind) == (True, "deadline")


@pytest.mark.parametrize(
    ("may_die", "first", "second", "kind", "judged"),
    [
        ({0}, [CRASH], [PASS, DONE], "finished", [1]),
        ({0}, [CRASH], [], "deadline", [1]),
        ({1}, [CRASH], [], "settled", [0, 1]),
        ({0}, [FAIL, CRASH], [], "settled", [0, 1]),
        ({0}, [m.Exited(None)], [], "settled", [0, 1]),
        ({0, 1}, [CRASH], [CRASH], "finished", [1]),
    ],
)
def test_only_a_death_that_is_allowed_leaves_the_test_to_the_others(
    may_die, first, second, kind, judged
):
    run = replace(begin(), may_die=frozenset(may_die))
    assert wait(run, [first, second], [IDLE, RUNNING])[0] == kind
    events = [
        m.FromRank(1, r, RUN, each) for r, said in enumerate([first, second]) for each in said
    ]
    assert [record.rank for record in step(run, events, 0).run.evidence] == judged


def test_no_time_passes_while_an_ide_holds_a_rank():
    paused = [m.FromRank(1, 1, RUN, m.Paused(1)), m.FromRank(1, 0, RUN, FAIL)]
    run = step(begin(), paused, 0).run
    while run.clock.wake_at < 100:
        run = step(run, [], run.clock.wake_at).run
    assert (run.ending, run.clock.elapsed) == (None, 0)
    run = step(run, [m.FromRank(1, 1, RUN, m.Paused(-1))], run.clock.wake_at).run
    assert step(run, [], run.clock.wake_at).run.clock.elapsed > 0
