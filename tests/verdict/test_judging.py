"""From records to a verdict, and to the ranks' fate."""

from dataclasses import replace

import pytest
from sample_records import (
    ANY,
    CRASH,
    DONE,
    FAIL,
    NAMED,
    PASS,
    SKIP,
    STRICT,
    XFAIL,
    barrier,
    records,
    result,
    tally,
    waiting_in,
)

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Tally
from pytest_distparallel.verdict.blame import has_unpaired_calls
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.fate import decide
from pytest_distparallel.verdict.judging import judge
from pytest_distparallel.verdict.records import Ending, RankRecord

BOTH, OTHERS = barrier(0, 1), barrier(1, 2)
LOST = result("failed", raised="RuntimeError", awaited=[BOTH])
LOST_IN_WORDS = result("failed", raised="RuntimeError", text="Connection reset by peer")
STRICT_PASS = result("xpassed_strictly")
UNMATCHED = m.Finished(tally=tally(OTHERS))

# What each rank said, and the outcome. A rank that neither finished nor died met the deadline.
OUTCOMES = {
    "all pass": ([PASS, DONE], [PASS, DONE], "passed"),
    "one fails": ([PASS, DONE], [FAIL, DONE], "failed"),
    "one skips": ([PASS, DONE], [SKIP, DONE], "skipped"),
    "one says nothing": ([PASS, DONE], [DONE], "failed"),
    "one says nothing beside an xfail": ([XFAIL, DONE], [DONE], "failed"),
    "one exits with status 0 after passing": ([PASS, DONE], [PASS, m.Exited(0)], "failed"),
    "one never finishes": ([PASS, DONE], [PASS], "failed"),
    "an xfail beside a pass": ([XFAIL, DONE], [PASS, DONE], "xfailed"),
    "an xfail beside a failure": ([XFAIL, DONE], [FAIL, DONE], "failed"),
    "an xfail beside a hang": ([XFAIL, DONE], [], "failed"),
    "an xfail beside a crash": ([XFAIL, DONE], [CRASH], "failed"),
    "an xfail, then a failed teardown": ([XFAIL, result("failed", "teardown"), DONE], "failed"),
    "a marked crash": ([PASS, DONE], [ANY, CRASH], "xfailed"),
    "a marked hang": ([PASS, DONE], [ANY], "xfailed"),
    "a crash on the rank without the marker": ([ANY, XFAIL, DONE], [CRASH], "failed"),
    "a crash under raises=": ([NAMED, XFAIL, DONE], [NAMED, CRASH], "failed"),
    "a wait for the rank that xfailed": ([XFAIL, DONE], [waiting_in(BOTH)], "xfailed"),
    "a wait for a marked hang": ([ANY], [waiting_in(BOTH)], "xfailed"),
    "a wait for another rank": ([XFAIL, DONE], [waiting_in(OTHERS)], [PASS, DONE], "failed"),
    "a chain of waits": ([XFAIL, DONE], [waiting_in(BOTH)], [waiting_in(OTHERS)], "xfailed"),
    "an error in a wait for the dead": ([ANY, CRASH], [LOST, DONE], "xfailed"),
    "an error that only reads like one": ([ANY, CRASH], [LOST_IN_WORDS, DONE], "failed"),
    "an error in a call that the peer never made": ([XFAIL, DONE], [LOST, DONE], "xfailed"),
    "an error in a call that the peer made": (
        [replace(XFAIL, tally=tally(BOTH)), DONE],
        [LOST, DONE],
        "failed",
    ),
    "the same, where the peer destroyed the group": (
        [replace(XFAIL, tally=tally(BOTH)), m.Finished(groups=[OTHERS.lane])],
        [LOST, DONE],
        "xfailed",
    ),
    "an error in making a group, whose store has died": (
        [ANY, CRASH],
        [replace(LOST, awaited=[replace(OTHERS, lane="new group")]), DONE],
        [PASS, DONE],
        "xfailed",
    ),
    "an error in a wait for the living": ([PASS, DONE], [LOST, DONE], [XFAIL, DONE], "failed"),
    "unmatched calls beside an xfail": ([XFAIL, DONE], [PASS, UNMATCHED], [PASS, DONE], "failed"),
    "a call that an xfail left unmatched": (
        [PASS, DONE],
        [PASS, UNMATCHED],
        [XFAIL, DONE],
        "xfailed",
    ),
    "a strict pass beside a skip": ([SKIP, DONE], [STRICT_PASS, DONE], "xpassed_strictly"),
    "a strict pass beside an xfail": ([XFAIL, DONE], [STRICT_PASS, DONE], "xfailed"),
    "a strict pass, then an excused teardown": (
        [STRICT_PASS, result("xfailed", "teardown"), DONE],
        "xpassed_strictly",
    ),
    "a failed subtest beside an xfail": (
        [XFAIL, DONE],
        [result("failed", subtest="one"), PASS, DONE],
        "failed",
    ),
}

# The same under a marker that was added too late for the ranks to have it.
LATE_OUTCOMES = {
    "a failure": (ANY, [FAIL, DONE], "xfailed"),
    "a crash": (ANY, [CRASH], "xfailed"),
    "a pass": (ANY, [PASS, DONE], "xpassed"),
    "a strict pass beside a skip": (STRICT, [SKIP, DONE], [PASS, DONE], "xpassed_strictly"),
    "only skips": (STRICT, [SKIP, DONE], "skipped"),
    "the named exception": (NAMED, [result("failed", raised="KeyError"), DONE], "xfailed"),
    "another exception": (NAMED, [FAIL, DONE], "failed"),
    "a test that was not collected": (ANY, [replace(FAIL, raised=()), DONE], "failed"),
}

# The action, whether the ranks are in step, and part of the reason.
FATES = {
    "a pass": ([PASS, DONE], [PASS, DONE], ("keep", True, "")),
    "a skip": ([SKIP, DONE], [PASS, DONE], ("keep", True, "")),
    "a refusal": ([PASS, m.Finished(refused=True)], [PASS, DONE], ("check", True, "")),
    "a failure": ([FAIL, DONE], [PASS, DONE], ("drain", True, "failed")),
    "an xfail": ([XFAIL, DONE], [PASS, DONE], ("drain", True, "as expected")),
    "a death": ([CRASH], [PASS, DONE], ("drain", False, "failed")),
    "a hang": ([XFAIL, DONE], [waiting_in(BOTH)], ("drain", False, "as expected")),
    "one failed setup": ([result("failed", "setup"), DONE], [PASS, DONE], ("drain", False, "fail")),
    "unmatched calls": ([PASS, m.Finished(tally=tally(BOTH))], [PASS, DONE], ("drain", False, "")),
    "a leftover": (
        [PASS, DONE],
        [PASS, m.Finished(spoiled="a thread")],
        ("drain", True, "rank 1: a thread"),
    ),
    "a wait that raised": (
        [PASS, m.Finished(tally=Tally(comparable=False))],
        [PASS, DONE],
        ("drain", False, "rank 0: a wait raised"),
    ),
    "uneven groups": (
        [PASS, m.Finished(tally=Tally(step=[1]))],
        [PASS, DONE],
        ("drain", False, "how many groups"),
    ),
}


def verdict_on(ranks, late=None):
    heard = records(*ranks)
    kind = "deadline" if any(record.is_busy for record in heard) else "finished"
    return judge(heard, Ending(kind, unpaired=has_unpaired_calls(heard)), Narrator("/"), late)


@pytest.mark.parametrize("name", OUTCOMES)
def test_outcome(name):
    *ranks, outcome = OUTCOMES[name]
    assert verdict_on(ranks).outcome == outcome


@pytest.mark.parametrize("name", LATE_OUTCOMES)
def test_outcome_under_a_late_marker(name):
    late, *ranks, outcome = LATE_OUTCOMES[name]
    assert verdict_on(ranks, late).outcome == outcome


@pytest.mark.parametrize(
    ("ranks", "headline"),
    [
        (([XFAIL, DONE], [FAIL, DONE]), "rank 1: planted"),
        (([XFAIL, DONE], []), "timeout"),
        (([LOST, DONE], [CRASH]), "rank 1 died"),
        (([LOST_IN_WORDS, DONE], [CRASH]), "rank 1 died"),
    ],
)
def test_the_headline_is_what_made_the_test_red(ranks, headline):
    assert verdict_on(ranks).longrepr["reprcrash"]["message"].startswith(headline)


@pytest.mark.parametrize("name", FATES)
def test_fate(name):
    *ranks, (action, in_step, reason) = FATES[name]
    fate = decide(records(*ranks), verdict_on(ranks))
    assert (fate.action, fate.in_step) == (action, in_step)
    assert reason in fate.reason
    assert bool(fate.reason) == (action == "drain")


@pytest.mark.parametrize(
    ("name", "of_a_class", "of_a_suite"),
    [
        ("a pass", "keep", "keep"),
        ("a failure", "drain", "check"),
        ("an xfail", "drain", "check"),
        ("a death", "drain", "drain"),
        ("a hang", "drain", "drain"),
        ("one failed setup", "drain", "drain"),
        ("unmatched calls", "drain", "drain"),
        ("uneven groups", "keep", "keep"),
    ],
)
def test_fate_of_ranks_that_another_harness_would_look_after(name, of_a_class, of_a_suite):
    *ranks, _ = FATES[name]
    fates = [decide(records(*ranks), verdict_on(ranks), upkeep=each) for each in ("class", "suite")]
    assert [fate.action for fate in fates] == [of_a_class, of_a_suite]


def test_sound_ranks_can_be_dismissed_and_those_that_never_started_are_killed():
    assert decide(records([PASS, DONE]), dismissal="no room").reason == "no room"
    assert decide([RankRecord(0)]).action == "kill"
