"""The rules, the search for where callers part, and the trace, on calls that are written down."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Module, Operation, Sharding, Tally
from pytest_distparallel.protocol.codec import encode
from pytest_distparallel.protocol.history import History
from pytest_distparallel.protocol.messages import SpanBegan, SpanEnded
from pytest_distparallel.verdict.explain import timeline as trace
from pytest_distparallel.verdict.explain.last_calls import first_difference
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.pairing import spoiled_groups, unpaired_lanes
from pytest_distparallel.verdict.rules import order
from pytest_distparallel.verdict.rules.checking import breaches
from pytest_distparallel.verdict.rules.evidence import Evidence

GROUPS = {"all": (0, 1, 2), "low": (0, 1), "high": (1, 2)}


def collective(group="low", **fields):
    call = Operation(0, "all_reduce", group, GROUPS[group], group, 0, "", "", None)
    return replace(call, **fields)


def transfer(name, source, destination, parcel=("float32", [2], 8), group="all", **fields):
    ends = {"members": (source, destination), "peer": destination if name == "send" else source}
    parcels = {"sends" if name == "send" else "receives": [parcel], "nbytes": parcel[2]}
    lane = lanes.transfer_lane(group, 0, source, destination)
    fields["signature"] = str(parcel[2])
    return collective(group, name=name, lane=lane, **ends, **parcels, **fields)


def evidence(*ranks):
    """Each rank's calls, and lists of calls for its batches. They are numbered here."""
    histories = {}
    for rank, batches in enumerate(ranks):
        calls, counts = [], Counter()
        for batch in batches:
            first = len(calls) + 1
            for call in batch if isinstance(batch, list) else [batch]:
                counts[call.lane] += 1
                numbers = {"issued": len(calls) + 1, "number": counts[call.lane], "batch": first}
                calls.append(replace(call, **numbers))
        histories[rank] = History(calls)
    return Evidence(histories)


def titles(*ranks):
    return " ".join(breach.title for breach in breaches(evidence(*ranks)))


@pytest.mark.parametrize(
    ("expected", "by_default", "at_all"),
    [
        (("float32", [4], 16), "", ""),
        (("uint8", [16], 16), "", ""),
        (("int32", [4], 16), "format", "format"),
        (("uint8", [32], 32), "format", "size"),
        (("float32", [8], 32), "", "size"),
        (("float32", [2, 2], 16), "", "shape"),
    ],
)
def test_the_two_ends_of_a_transfer(expected, by_default, at_all):
    for word, fields in ((by_default, {}), (at_all, {"is_portable": True, "is_strict": True})):
        send = transfer("send", 0, 1, ("float32", [4], 16), **fields)
        found = titles([send], [transfer("recv", 0, 1, expected, **fields)])
        assert word in found and bool(word) == bool(found)


def test_a_receive_from_any_source_is_wrong_only_if_no_send_suits_it():
    floats, integers, halves = ("float32", [2], 8), ("int32", [2], 8), ("float16", [4], 8)
    senders = [transfer("send", 1, 0, floats)], [transfer("send", 2, 0, integers)]
    for last, is_wrong in ((floats, False), (halves, True)):
        receives = [transfer("recv", lanes.ANY_SOURCE, 0, each) for each in (integers, last)]
        assert ("format" in titles(receives, *senders)) == is_wrong


@pytest.mark.parametrize(
    ("other", "is_wrong"),
    [
        (Module("FSDP", "a"), False),
        (Module("FSDP", "b"), True),
        (Module("FSDP", ""), True),
        (Module("FSDP", "b", within="Model"), False),
        (Module("DDP", "b"), False),
        (None, False),
    ],
)
def test_modules_are_compared_only_where_their_names_can_be(other, is_wrong):
    found = titles([collective(module=Module("FSDP", "a"))], [collective(module=other)])
    assert bool(found) == is_wrong


@pytest.mark.parametrize(
    ("number", "line", "repeat", "is_wrong"),
    [(1, 5, 1, False), (1, 6, 1, False), (2, 5, 1, False), (2, 5, 2, True), (2, 6, 1, True)],
)
def test_models_are_told_apart_by_when_and_where_they_were_sharded(number, line, repeat, is_wrong):
    roots = Sharding(1, [("f.py", 5, "f")], 1), Sharding(number, [("f.py", line, "f")], repeat)
    found = titles(*([collective(module=Module("FSDP", "a", root=root))] for root in roots))
    assert bool(found) == is_wrong


def test_a_journal_may_overlap_itself_and_end_in_a_torn_line():
    first = encode(collective(issued=1, number=1, batch=1)).decode()
    history = History.read([f"{first}c 1 2 2 2\n", 'c 1 2 2 2\nr 2\nc 1 3 2 3\nw 3 4 "a b"\nc 1 5'])
    assert [(call.issued, call.number) for call in history.operations] == [(1, 1), (3, 2)]
    assert history.waits == [("a b", 4, 3)]


def test_a_cycle_that_is_allowed_hides_no_other():
    def call(*ends):
        return (
            transfer(*ends, is_portable=True) if ends[1:] else collective(*ends, is_portable=True)
        )

    made = evidence(
        [call("all"), call("low"), call("send", 0, 1), call("recv", 1, 0)],
        [call("low"), call("all"), call("send", 1, 0), call("recv", 0, 1)],
    )
    for allowed, other in itertools.permutations(["group-order", "ungrouped-sends"]):
        assert [breach.rule for breach in breaches(replace(made, allow=[allowed]))] == [other]


def gets_stuck(ranks):
    """Runs each group's batches one at a time, and each rank's collectives one at a time."""
    left = {rank: list(history.operations) for rank, history in ranks.histories.items()}

    def can_run(rank, call):
        return not any(
            earlier.batch < call.batch
            and (earlier.group == call.group or earlier.peer is call.peer is None)
            for earlier in left[rank]
        )

    while True:
        ready = Counter((c.lane, c.number) for r in left for c in left[r] if can_run(r, c))
        after = {r: [c for c in left[r] if ready[c.lane, c.number] < len(c.members)] for r in left}
        if after == left:
            return any(left.values())
        left = after


def test_a_cycle_is_found_exactly_if_the_calls_get_stuck():
    answers = Counter()
    for seed in range(1500):
        draw, ranks = random.Random(seed), [[], [], []]
        for _ in range(draw.randint(2, 5)):
            group = draw.choice(list(GROUPS))
            ends = draw.sample(GROUPS[group], 2)
            calls = dict.fromkeys(GROUPS[group], collective(group))
            if draw.random() < 0.6:
                sides = zip(ends, ("send", "recv"), strict=True)
                calls = {rank: transfer(name, *ends, group=group) for rank, name in sides}
            for rank, call in calls.items():
                call, last = replace(call, is_portable=True), ranks[rank][-1:]
                fits = (
                    last and last[0][0].group == group and None not in (call.peer, last[0][0].peer)
                )
                last[0].append(call) if fits and draw.random() < 0.5 else ranks[rank].append([call])
        draw.shuffle(draw.choice(ranks))
        made = evidence(*ranks)
        answers[is_stuck := gets_stuck(made)] += 1
        assert bool(list(order.cycles(made))) == is_stuck, seed
    assert min(answers[True], answers[False]) > 300


def test_a_wait_holds_up_the_calls_of_other_groups():
    def call(name, source, destination, group):
        return transfer(name, source, destination, group=group, is_portable=True)

    made = evidence(
        [call("send", 0, 1, "all"), call("send", 0, 1, "low")],
        [call("recv", 0, 1, "low"), call("recv", 0, 1, "all")],
    )
    assert not list(order.cycles(made))
    waited = {
        rank: replace(history, waits=[("", 1, 1)]) for rank, history in made.histories.items()
    }
    assert list(order.cycles(Evidence(waited)))


def test_an_error_spoils_a_group_unless_every_member_had_it():
    def tally(broken, checksum=0):
        return Tally({"a": ((0, 1), 2, 0), "b": ((0, 1), 1, checksum)}, not broken, broken=broken)

    assert spoiled_groups({0: tally([("a", 1)]), 1: tally([["a", 1]])}) == set()
    uneven = {0: tally([("a", 1)]), 1: tally(None, checksum=1)}
    assert spoiled_groups(uneven) == {"a"}
    assert unpaired_lanes(uneven) == {"b"}
    assert spoiled_groups({0: Tally(comparable=False)}) is None


@pytest.mark.parametrize(
    ("routes", "place"),
    [
        (["abab", "abab"], None),
        (["abab", "aba"], 3),
        (["ablab", "abab"], 2),
        (["aaalaaa", "aaaaaa"], 3),
        (["rablab", "oabab"], 3),
        (["rfbrfbrfbrfb", "ofbofboflbofb"], 8),
        (["axb", "ayb"], 1),
        (["abc", "abc", "ac"], 1),
    ],
)
def test_where_callers_part(routes, place):
    assert first_difference(routes) == place


def test_a_trace_keeps_both_ends_of_a_long_test():
    line, calls = trace.Timeline(1, 0), 3 * trace.LAST
    for number in range(1, calls + 1):
        call = collective(issued=number, number=number)
        for start, is_wait in ((number, False), (number + 0.25, True)):
            line.hear(0, SpanBegan(1, start, call, is_wait))
            line.hear(0, SpanEnded(1, start + 0.25))
    events = line.trace("test", calls + 1, Narrator("/"))["traceEvents"]
    numbers = [event["args"]["number"] for event in events if event["ph"] == "X"]
    assert numbers == [*range(1, trace.FIRST + 1), *range(calls - trace.LAST + 1, calls + 1)]
    assert events[-1]["name"].startswith(str(calls - len(numbers)))
    assert events[0]["args"]["name"] == f"rank 0 (waited {calls * 500} ms)"
