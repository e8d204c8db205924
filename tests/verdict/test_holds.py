"""When --dist-vary's schedule lets a held rank go on, and what it then says of a failure."""

from dataclasses import replace

import pytest

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.verdict import holds, waiting
from pytest_distparallel.verdict.explain.holds import explain
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.records import RankRecord

RUN, EVERYONE = 7, (0, 1, 2)


def line(number):
    return Frame("/project/test_it.py", number, "test_it")


def call(number, members=EVERYONE, issued=None):
    lane = str(members)
    return Operation(issued or number, "barrier", "a group", members, lane, number, "", "", line(1))


def position(*calls, waits=False, queued=()):
    tally = Tally({each.lane: (each.members, each.number, 0) for each in calls})
    awaited = [[calls[-1].issued]] if waits else []
    return m.Position(len(calls), "", waits, awaited, tally=tally, operations=calls, queued=queued)


def held(*calls):
    return m.Held(len(calls), position(*calls), line(2), calls[-1] if calls else None)


def waits(*calls, **more):
    return m.Watched(RUN, position(*calls, waits=True, **more))


def use(verb, path, *calls):
    return m.FileUse(
        verb, path, line(3 if verb == "read" else 4), len(calls), position(*calls).tally
    )


def failure(*raised):
    return m.PhaseResult("call", "failed", 0, 0, raised=raised)


class Play:
    def __init__(self, kind="behind"):
        self.holds = holds.Holds(RUN, m.Schedule(kind, EVERYONE if kind == "ahead" else (2, 1, 0)))
        self.records = [RankRecord(rank) for rank in EVERYONE]

    def hear(self, *said, now=0):
        """Returns the ranks that are to go on, each with its word."""
        for rank, message in said:
            self.records[rank] = self.records[rank].hearing(message)
        events = [m.FromRank(1, rank, RUN, message) for rank, message in said]
        self.holds, orders = holds.step(self.holds, events, self.records, now)
        self.asked = {rank: word for rank, word in orders if isinstance(word, m.Watch)}
        return {rank: word for rank, word in orders if isinstance(word, m.Resume)}

    def explained(self):
        return " ".join(explain(self.holds, self.records, Narrator("/project")).split())


def test_a_rank_goes_on_once_every_other_waits_for_it_or_has_finished():
    play = Play()
    assert not play.hear((0, held())) and play.asked.keys() == {1, 2}
    assert not play.hear((1, waits(call(1)))) and not play.asked
    assert play.hear((2, m.Finished())) == {0: m.Resume(RUN, [], [])}


def test_a_wait_that_can_end_is_watched_anew():
    play = Play()
    play.hear((0, held(call(1))))
    assert not play.hear((1, waits(call(1))), (2, waits(call(1))))
    assert play.asked == {1: m.Watch(RUN, [1]), 2: m.Watch(RUN, [1])}


def test_a_call_that_all_have_made_may_be_stuck_behind_another_on_a_stream():
    play, with_held, pair = Play(), call(1, (0, 1)), call(1, (1, 2), issued=2)
    one = waits(with_held, pair, queued=[(1, 1), (2, 2)])
    assert play.hear((0, held()), (1, one), (2, waits(pair))).keys() == {0}


def test_the_rank_behind_is_the_last_to_go_on():
    assert Play().hear((0, held()), (1, held()), (2, waits(call(1)))).keys() == {1}


def test_of_the_ranks_behind_a_leader_the_first_that_it_needs_goes_on():
    play = Play("ahead")
    assert play.hear((0, waits(call(1))), (1, held()), (2, held())).keys() == {1}
    assert play.asked.keys() == {1}
    assert play.hear((1, held(call(1)))).keys() == {2}
    assert not play.hear((2, held(call(1))))


@pytest.mark.parametrize(
    "half",
    [{"slept": holds.SLEEP_PATIENCE / 2}, {"worked": holds.WORK_PATIENCE / 2}],
    ids=["asleep", "at work"],
)
def test_patience_with_a_rank_that_waits_unseen_is_its_own_time(half):
    play, answer = Play(), m.Watched(RUN, None, **half)
    assert not play.hear((0, held()), (1, answer), (2, answer), now=1)
    assert play.hear((1, answer), now=1)[0].was_in_vain


def test_a_rank_that_does_not_answer_is_not_waited_for_long():
    play = Play()
    assert not play.hear((0, held()), now=1)
    assert not play.hear(now=holds.LONGEST_HOLD)
    assert play.hear(now=holds.LONGEST_HOLD + 1).keys() == {0}


@pytest.mark.parametrize(
    ("said", "now"), [([(1, m.NeedInput())], 0), ([(1, m.Paused(1))], 0), ([], holds.BUDGET + 1)]
)
def test_a_debugger_or_the_budget_ends_the_schedule(said, now):
    play = Play()
    play.hear((0, held()))
    assert play.hear(*said, now=now) == dict.fromkeys(EVERYONE, m.Resume(RUN, is_last=True))


def test_holds_do_not_count_against_the_deadline():
    def ending(seconds):
        state = holds.Holds(RUN, m.Schedule("behind"), seconds=seconds)
        clock, limits = waiting.Clock(0, 0, elapsed=12), waiting.Limits(10)
        run = waiting.Run(m.Order(RUN), (RankRecord(0),), limits, clock, holds=state)
        return waiting.step(run, [], 0).run.ending

    assert ending(1).kind == "deadline"
    assert ending(3) is None


BROKE_OFF = Tally(comparable=False)


@pytest.mark.parametrize(
    ("timeout", "failed", "is_in_doubt"),
    [
        (1, replace(failure("AssertionError"), tally=BROKE_OFF), True),
        (1, replace(failure("DistStoreError"), longrepr="wait timeout after 1000ms"), True),
        (60, replace(failure("RuntimeError"), tally=BROKE_OFF), False),
        (1, failure("AssertionError"), False),
        (1, failure("FileNotFoundError"), False),
        (60, failure("TimeoutError"), True),
    ],
)
def test_a_failure_is_in_doubt_only_if_a_timeout_has_run_out(timeout, failed, is_in_doubt):
    play = Play()
    play.hear((0, held()), (1, m.ShortestTimeout(timeout)))
    play.hear((1, failed), now=2)
    assert holds.may_have_caused_a_timeout(play.holds, play.records) == is_in_doubt


def race(first, second, *calls):
    """The news of the hold comes last, as it can."""
    play = Play()
    play.hear((1, first), (1, failure("OSError")))
    play.hear((0, held(*calls)))
    words = play.hear((2, m.Finished()))
    play.hear((0, second))
    return play, words[0]


def test_both_ends_of_a_race_are_named():
    play, word = race(use("read", "/a/b", call(1)), use("wrote", "/a/b", call(1)), call(1))
    assert word.files == ["/a/b"] and word.is_last
    text = play.explained()
    assert "rank 0 stood just after barrier #1 of a group test_it.py:2" in text
    assert "rank 1 read /a/b test_it.py:3 rank 0 only then wrote it test_it.py:4" in text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        # The held rank may have waited for a call that the other made after its use.
        (use("wrote", "/a"), use("read", "/a", call(1))),
        (use("read", "/a", call(1)), use("wrote", "/a", call(1), call(2))),
        (use("read", "/a", call(1)), use("read", "/a", call(1))),
        (use("read", "/ab", call(1)), use("wrote", "/a", call(1))),
        (use("made", "/a", call(1)), use("wrote", "/a/b", call(1))),
    ],
    ids=["ordered", "a later stretch", "two reads", "another file", "a folder for all"],
)
def test_other_uses_of_files_are_no_race(first, second):
    text = race(first, second, call(1))[0].explained()
    assert "only then" not in text and "ran on meanwhile, and failed" in text


def test_no_barrier_is_proposed_for_what_every_rank_fails_of():
    play = Play()
    play.hear((0, held()), *((rank, failure("KeyError")) for rank in (1, 2)))
    assert "barrier is missing" in play.explained()
    play.hear((0, failure("KeyError")))
    assert "barrier is missing" not in play.explained()


def test_a_late_answer_is_not_taken_for_the_next_runs():
    play = Play()
    play.hear((0, held()), (1, m.Finished()))
    assert not play.hear((2, replace(waits(call(1)), run=RUN - 1)))
