"""Short ways to write what a rank has said."""

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.verdict.records import RankRecord

ANY = m.Expectation("known")
STRICT = m.Expectation("known", strict=True)
NAMED = m.Expectation("known", raises=["KeyError"])
CRASH = m.Exited(-11)
DONE = m.Finished()


def barrier(*members):
    return Operation(1, "barrier", "a group", members, str(members), 1, "barrier", "", None)


def tally(*calls):
    return Tally({call.lane: (call.members, call.number, 0) for call in calls})


def result(outcome, when="call", raised="ValueError", text="planted", **details):
    longrepr = ("test.py", 1, "Skipped: why") if outcome == "skipped" else text
    details.setdefault("tally", tally())
    return m.PhaseResult(when, outcome, 0, 0, longrepr, "known", [raised], **details)


def waiting_in(call):
    return m.Position(1, "call", True, [[1]], True, tally=tally(call), operations=[call])


PASS, FAIL, SKIP, XFAIL = map(result, ("passed", "failed", "skipped", "xfailed"))


def records(*ranks):
    """Each argument lists the messages of one rank."""
    made = []
    for rank, messages in enumerate(ranks):
        record = RankRecord(rank, ready=True)
        for message in messages:
            record = record.hearing(message)
        made.append(record)
    return tuple(made)
