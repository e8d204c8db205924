"""What is decided of a watched world, on calls that are written down."""

from collections import Counter
from dataclasses import replace

import pytest

from pytest_distparallel.protocol import history, lanes
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.codec import encode
from pytest_distparallel.protocol.messages import Position, Recorded
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.protocol.streams import OtherDevice
from pytest_distparallel.protocol.watching import AtHome, Left, Terms
from pytest_distparallel.verdict import backlog
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.watching import WatchedWorld

SITE = Frame("/train.py", 1, "main")
SUM = Operation(0, "all_reduce", "all", (0, 1), "all", 0, "sum", "", SITE)
OTHER = replace(SUM, name="barrier", signature="barrier")


def transfer(name, tag=0, dtype="float32", source=0):
    ends = {"members": (source, 1), "peer": 1 if name == "send" else source, "tag": tag}
    parcels = {"sends" if name == "send" else "receives": [(dtype, [1], 4)], "signature": "4"}
    lane = lanes.transfer_lane("all", tag, source, 1)
    return replace(SUM, name=name, lane=lane, is_portable=True, **ends, **parcels)


class Script:
    """Two ranks and a clock."""

    def __init__(self, ranks=(0, 1), **terms):
        self.world = WatchedWorld(2, Terms(**{"stall": 1.0} | terms), Narrator("/"), 0)
        self.now, self.found, self.notices = 0.0, [], {}
        self.clocks, self.counts, self.last = Counter(), (Counter(), Counter()), {}
        self.waiting = set()
        for rank in ranks:
            self.world.add(rank)

    def lines(self, rank, *calls):
        text = ""
        for call in calls:
            self.clocks[rank] += 1
            self.counts[rank][call.lane, call.members] += 1
            issued, number = self.clocks[rank], self.counts[rank][call.lane, call.members]
            self.last[rank] = replace(call, issued=issued, number=number, batch=issued)
            text += encode(self.last[rank]).decode()
        return text

    def call(self, rank, *calls):
        self.world.hear(rank, Recorded(self.lines(rank, *calls)))
        self.found += self.world.check(self.now)

    def tally(self, rank):
        return Tally({lane: (who, n, 0) for (lane, who), n in self.counts[rank].items()})

    def leave(self, rank, has_failed=False):
        self.world.hear(rank, Left(self.tally(rank), "", has_failed))

    def position(self, rank, detailed):
        if rank not in self.waiting:
            return Position(self.clocks[rank], "call", False, detailed=detailed)
        call = self.last[rank]
        details = {"operations": [call], "tally": self.tally(rank), "awaited": call.issued}
        return Position(self.clocks[rank], "call", True, [[call.issued]], detailed, **details)

    def pass_time(self, seconds, is_anyone_leaving=False):
        """Returns the headlines so far."""
        for _ in range(round(seconds / 0.25)):
            self.now += 0.25
            step = self.world.step(self.now, is_anyone_leaving)
            self.found += step.reports
            if step.is_quiet:
                for rank in self.world.ask(self.world.living):
                    self.world.hear(rank, self.position(rank, True))
                self.notices[round(self.now)] = self.world.notice()
            if step.is_deadlocked:
                break
            for rank in step.probe:
                self.world.hear(rank, self.position(rank, step.detailed))
        return " ".join(report.headline for report in self.found)

    def kept(self):
        return max(len(each.operations) for each in self.world._backlog.histories().values())


def deadlocked(**options):
    script = Script(**options)
    script.call(0, SUM)
    script.waiting = {0, 1}
    return script


@pytest.mark.parametrize(("stall", "is_proved"), [(1.0, True), (None, False)])
def test_a_deadlock_must_stand(stall, is_proved):
    script = deadlocked(stall=stall)
    script.call(1, transfer("recv"))
    assert not script.pass_time(1)
    assert ("deadlock" in script.pass_time(1)) == is_proved


def test_calls_that_pair_up_are_only_slow():
    script = deadlocked()
    script.call(1, SUM)
    assert not script.pass_time(25)
    first, second = script.notices.values()
    assert "may only be slow" in first
    assert second is None


@pytest.mark.parametrize(("call", "is_timed"), [(OTHER, False), (OTHER, True), (SUM, False)])
def test_a_mismatch_is_hopeless_though_a_thread_could_act(call, is_timed):
    script = deadlocked()
    script.call(1, call)
    for rank in script.world.ask((0, 1)):
        position = replace(script.position(rank, True), blocked=False)
        script.world.hear(rank, replace(position, waits=[]) if is_timed and rank else position)
    report = script.world.hopeless_mismatch()
    assert (report and report.fault) == ("hung" if call is OTHER and not is_timed else None)


def test_a_rank_at_work_gets_longer_before_a_notice():
    script = deadlocked()
    script.waiting = {0}
    assert not script.pass_time(70)
    assert list(script.notices) == [60]


def test_a_rank_that_has_finished_has_time_to_give_its_peers_an_error():
    script = deadlocked()
    script.leave(1)
    assert not script.pass_time(5, is_anyone_leaving=True)
    assert not script.pass_time(1.5)
    assert "deadlock" in script.pass_time(1.5)
    assert "rank 1  finished after 0 collectives" in script.found[0].text


@pytest.mark.parametrize("how", ["dies", "fails", "is absent"])
def test_a_missing_rank_is_the_launchers_business(how):
    script = deadlocked(ranks=(0,) if how == "is absent" else (0, 1))
    if how == "dies":
        script.world.lose(1)
    elif how == "fails":
        script.leave(1, has_failed=True)
    assert not script.pass_time(15)
    assert ("not made its process group" if how == "is absent" else "died") in script.notices[10]
    assert script.world.has_room_for(1) == (how == "is absent")


@pytest.mark.parametrize(
    ("call", "has_failed", "allow", "is_found"),
    [
        (SUM, False, (), True),
        (SUM, True, (), False),
        (SUM, False, ("unmatched-call",), False),
        (transfer("recv"), False, (), False),
    ],
)
def test_an_unmatched_call(call, has_failed, allow, is_found):
    script = Script(allow=allow)
    script.call(1, call)
    script.leave(0, has_failed)
    script.leave(1)
    assert script.world.is_over
    assert [r.fault for r in script.world.conclude() if r.fault] == ["failed"] * is_found


@pytest.mark.parametrize("line", [f"{history.REFUSED} 1\n", f"{history.BROKE} 1 2\n", ""])
def test_a_breach_waits_for_the_backend_to_object(line):
    script = Script()
    script.call(0, SUM)
    script.call(1, OTHER)
    assert not script.pass_time(1.25)
    script.world.hear(1, Recorded(line))
    assert script.pass_time(3).count("[call-mismatch]") == (not line)


@pytest.mark.parametrize(
    ("call", "fault"), [(OTHER, None), (replace(SUM, signature="larger"), "failed")]
)
def test_a_mismatch_in_which_ranks_die(call, fault):
    """gloo aborts for a wrong size. Other calls hang, and a launcher may end them as expected."""
    script = Script()
    script.call(0, SUM)
    script.call(1, call)
    script.world.lose(0), script.world.lose(1)
    (report,) = script.world.conclude()
    assert (report.fault, report.headline.endswith("[call-mismatch]")) == (fault, True)


def test_a_long_run_keeps_few_calls_and_misses_no_breach():
    script, most = Script(), 0
    for turn in range(60):
        sends = [transfer("send", tag) for tag in (1, 2)] * 100
        receives = [transfer("recv", tag) for tag in (1, 2)] * 100
        receives[7] = transfer("recv", 2, "int32" if turn == 30 else "float32")
        # One rank is heard well before the other, and makes calls that the other does not.
        script.call(0, *sends, *[replace(SUM, lane="own", members=(0,))] * 99)
        script.pass_time(0.5)
        script.call(1, *receives)
        most = max(most, script.kept())
    assert script.pass_time(2).count("[") == 1
    assert script.found[0].headline.endswith("[number-format]")
    assert most < backlog.MANY


def test_calls_that_never_pair_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(backlog, "MANY", 300)
    monkeypatch.setattr(backlog, "MOST", 900)
    script = Script()
    for _ in range(30):
        script.call(0, *[transfer("send", tag) for tag in (1, 2, 3)] * 33)
    assert script.kept() < 1100
    script.call(1, *[transfer("recv", tag) for tag in (1, 2, 3)] * 200)
    assert not script.pass_time(3)


def test_lines_that_are_heard_twice_count_once():
    script = Script()
    first, second = (script.lines(0, *[SUM] * 400) for _ in range(2))
    script.call(1, *[SUM] * 800)
    for lines in (first[:1000], first, second[:-9], first, second):
        script.world.hear(0, Recorded(lines))
        script.pass_time(1)
    calls = script.world._backlog.histories()[0].operations
    assert [call.number for call in calls] == list(range(801 - backlog.RECENT, 801))


def test_a_device_is_a_ranks_own_once_it_has_used_it():
    script = Script()
    script.world.hear(1, OtherDevice("cuda:0", 0, False, SITE, (), "", ""))
    assert not script.pass_time(3)
    script.world.hear(0, AtHome())
    assert "[other-device]" in script.pass_time(3)
