"""When a host lets ranks begin the next test of a window."""

from dataclasses import replace

import pytest

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Tally
from pytest_distparallel.protocol.codec import encode
from pytest_distparallel.verdict.window import LONGEST_WINDOW, SLOW_TEST, Window

TESTS = [m.RunTest(run, f"test{run}", None, 0, "", 60) for run in (1, 2, 3)]
TALLY = Tally({"world": ([0, 1], 2, 77)}, step=[1])
PASSED = m.Finished(tally=TALLY, times=[(when, 0, 0) for when in ("setup", "call", "teardown")])
CALL = m.PhaseResult("call", "passed", 0, 0)
CLOSED = m.WindowClosed()


def answer(window, *said, run=1, now=0):
    """The first that there is. Rank 0 says all but the last message."""
    ranks = [0] * (len(said) - 1) + [1]
    answers = (window.hear(r, run, encode(each), now) for r, each in zip(ranks, said, strict=True))
    return next(filter(None, answers), None)


def test_each_pass_leads_to_the_next_test_and_the_last_to_the_end():
    window = Window(TESTS[:2], 2, 0)
    assert answer(window, PASSED, PASSED) == TESTS[1]
    window.extend(TESTS[2:], 0)
    assert answer(window, PASSED, PASSED, run=2) == TESTS[2]
    assert answer(window, PASSED, PASSED, run=3) == CLOSED


def test_no_rank_goes_on_alone():
    assert answer(Window(TESTS, 2, 0), m.TimeLimit(5), m.Holding(True), PASSED) is None


@pytest.mark.parametrize(
    "changes",
    [
        {"warnings": [m.Warned("builtins", "UserWarning", "old", "f.py", 1)]},
        {"properties": [("loss", 1.5)]},
        {"times": (), "results": [replace(CALL, sections=[("log", "text")])]},
        {"parcels": {"a plugin": []}},
        {"tally": replace(TALLY, lanes={**TALLY.lanes, "own": ([0], 1, 5)})},
    ],
    ids=lambda changes: list(changes)[-1],
)
def test_what_bears_on_no_verdict_leaves_it_open(changes):
    assert answer(Window(TESTS, 2, 0), replace(PASSED, **changes), PASSED) == TESTS[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"times": [("setup", 0, 0), ("teardown", 0, 0)]},
        {"times": (), "results": [replace(CALL, subtest="only a part")]},
        {"spoiled": "a thread is still running"},
        {"refused": True},
        {"needs_journal": True},
        {"snapshots": [m.Snapshot("f.py", 1, "text", True)]},
        {"parcels": {"a plugin": ["a snapshot"]}},
        {"tally": replace(TALLY, comparable=False)},
        {"tally": replace(TALLY, step=[2])},
        {"tally": replace(TALLY, lanes={"world": ([0, 1], 3, 77)})},
        {"tally": replace(TALLY, lanes={"world": ([0, 1], 2, 78)})},
    ],
    ids=lambda changes: list(changes)[-1],
)
def test_an_ending_that_is_yet_to_be_judged_closes_it(changes):
    assert answer(Window(TESTS, 2, 0), replace(PASSED, **changes), PASSED) == CLOSED


@pytest.mark.parametrize(
    "message",
    [
        m.Raised(),
        replace(CALL, outcome="skipped"),
        m.Expectation("known"),
        m.StopRequest(None, "enough"),
        m.ExitRequested("enough", 0),
        m.NeedInput(),
        m.Exited(0),
    ],
    ids=lambda message: type(message).__name__,
)
def test_so_does_other_news_even_from_a_rank_that_has_finished(message):
    assert answer(Window(TESTS, 2, 0), PASSED, message, PASSED) == CLOSED


@pytest.mark.parametrize(("own", "expected"), [(1, TESTS[1]), (2, CLOSED)])
def test_the_ranks_must_have_had_the_same_parameters(own, expected):
    said = m.Parameters(1, 9, "n=1"), m.Parameters(own, 9, "n=2"), PASSED, PASSED
    assert answer(Window(TESTS, 2, 0), *said) == expected


def test_an_answer_to_another_order_is_no_pass():
    assert answer(Window(TESTS, 2, 0), PASSED, PASSED, run=7) == CLOSED


def test_ranks_wait_for_a_controller_that_has_fallen_silent():
    window = Window(TESTS, 2, 0)
    window.extend([], LONGEST_WINDOW)
    assert answer(window, PASSED, PASSED, now=1.5 * LONGEST_WINDOW) == TESTS[1]
    assert answer(window, PASSED, PASSED, run=2, now=2.5 * LONGEST_WINDOW) == CLOSED


def test_a_slow_test_is_timed_and_left_to_the_controller():
    window = Window(TESTS, 2, 0)
    window.count(0.75 * SLOW_TEST)
    assert answer(window, PASSED, PASSED) == TESTS[1]
    window.count(0.75 * SLOW_TEST)
    assert window.stamp(9) is None
    window.count(5)
    assert window.stamp(9) == m.FromRank(9, 0, 2, m.Elapsed(5 + 0.75 * SLOW_TEST))
    assert answer(window, PASSED, PASSED, run=2) == CLOSED
