"""The rules on streams and devices, on findings that are written down."""

from dataclasses import replace

import pytest

from pytest_distparallel.protocol.codec import decode, encode
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.protocol.streams import LeftDevice, OtherDevice, Stream, StreamRace, Use
from pytest_distparallel.verdict.rules.checking import breaches
from pytest_distparallel.verdict.rules.evidence import Evidence

DEFAULT, ONE, TWO, POOLED = Stream(0, 0), Stream(0, 7), Stream(0, 9), Stream(0, 3, is_pooled=True)


def use(stream, line=1, **fields):
    return Use("mul_", True, "float32[4]", stream, Frame("test_it.py", line, "test"), **fields)


def found(*ranks, allow=()):
    heard = {rank: [decode(encode(each)) for each in sent] for rank, sent in enumerate(ranks)}
    return breaches(Evidence({}, heard, allow=allow))


@pytest.mark.parametrize(
    ("earlier", "later", "call"),
    [
        (use(ONE), use(DEFAULT), "default.wait_stream(side)"),
        (use(DEFAULT), use(ONE), "side.wait_stream(default)"),
        (use(TWO), use(ONE), "side2.wait_stream(side1)"),
        (use(ONE), use(POOLED), "current_stream().wait_stream(side)"),
        (use(POOLED), use(ONE), "wait() on the callback's future"),
        (use(DEFAULT, is_in_flight=True), use(DEFAULT), "the work's wait()"),
    ],
)
def test_a_race_names_the_call_that_would_order_it(earlier, later, call):
    (breach,) = found([StreamRace(earlier, later)])
    assert f"call {call} between" in breach.advice


def test_ranks_with_other_stream_ids_are_told_together():
    (breach,) = found(
        [StreamRace(use(ONE), use(DEFAULT))], [StreamRace(use(Stream(1, 2)), use(Stream(1, 0)))]
    )
    assert breach.steps[0] == breach.steps[1]


def test_more_races_of_a_rule_come_after_the_other_rules():
    races = [StreamRace(use(ONE), use(DEFAULT, line)) for line in (2, 3)]
    listed = found([*races, StreamRace(use(ONE), use(None, 4))])
    assert [(each.rule, each.places[1].line) for each in listed] == [
        ("stream-race", 2),
        ("host-race", 4),
        ("stream-race", 3),
    ]


def on_device_of(owner):
    return OtherDevice(f"sim:{owner}", owner, False, Frame("test_it.py", 1, "test"))


@pytest.mark.parametrize(
    ("ranks", "culprits"),
    [
        ([[], [on_device_of(0)]], [1]),
        ([[], [on_device_of(0), LeftDevice()]], [1]),
        ([[], [replace(on_device_of(5), owner=None)]], []),
        ([[on_device_of(1), LeftDevice()], [on_device_of(0), LeftDevice()]], []),
        ([[on_device_of(1)], [on_device_of(0)]], [0, 1]),
    ],
)
def test_a_device_is_its_ranks_unless_that_has_left_it(ranks, culprits):
    assert [rank for breach in found(*ranks) for rank in breach.steps] == culprits
    assert not found(*ranks, allow=["other-device"])
