"""Disagreements that are wrong on every backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, combinations, starmap

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation, Parcel, Sharding
from pytest_distparallel.protocol.stacks import Frame, users_line
from pytest_distparallel.verdict.findings import Activity, Breach
from pytest_distparallel.verdict.pairing import clash
from pytest_distparallel.verdict.rule_names import Rule
from pytest_distparallel.verdict.rules.evidence import Evidence, breach_by, called, ends_of
from pytest_distparallel.wording import name_ranks

_BYTES = {"uint8", "int8"}
_ONE_DTYPE = "Only bytes travel, and the receiver reads them in its own format: use one dtype."


def mismatches(evidence: Evidence) -> Iterator[Breach]:
    paired = chain(evidence.collectives, starmap(ends_of, evidence.transfers))
    if clashing := [calls for calls in paired if clash(list(calls.values()))]:
        yield mismatch_of(min(clashing, key=lambda calls: min(c.issued for c in calls.values())))


def mismatch_of(calls: Mapping[int, Operation]) -> Breach:
    first = calls[min(calls)]
    if first.peer is not None:
        advice = "A receive must have room for all that is sent: send the size first."
        return breach_by("call-mismatch", "ranks disagree on a transfer", calls, advice)
    title = f"ranks disagree on collective #{first.number} of {first.group}"
    advice = "Calls pair up by their order: make the same ones, in one order, on every member."
    return breach_by("call-mismatch", title, calls, advice)


def _is_byte_view(sent: Parcel, expected: Parcel) -> bool:
    return sent[2] == expected[2] and bool(_BYTES & {sent[0], expected[0]})


def _differ_in_format(sent: Parcel, expected: Parcel) -> bool:
    return sent[0] != expected[0] and sent[2] > 0 and not _is_byte_view(sent, expected)


def transfer_formats(evidence: Evidence) -> Iterator[Breach]:
    for send, receive in (*evidence.transfers, *_surely_mismatched(evidence)):
        if any(map(_differ_in_format, send.sends, receive.receives)):
            title = "ranks disagree on the number format of a transfer"
            yield breach_by("number-format", title, ends_of(send, receive), _ONE_DTYPE)


def _surely_mismatched(evidence: Evidence) -> Iterator[tuple[Operation, Operation]]:
    """Beside a receive from any source: the calls whose format suits none at the other end."""
    for lane in {call.lane: None for _, call in evidence.open_receives if evidence.is_complete}:
        calls = [
            call
            for calls in evidence.calls.values()
            for call in calls
            if call.peer is not None and lanes.with_source(call.lane, lanes.ANY_SOURCE) == lane
        ]
        kinds = {(c.name, c.lane, repr((c.sends, c.receives))): c for c in reversed(calls)}.values()
        pairs = [
            (send, receive)
            for send in kinds
            for receive in kinds
            if send.sends and receive.receives and receive.lane in (lane, send.lane)
        ]
        fitting = [p for p in pairs if not any(map(_differ_in_format, p[0].sends, p[1].receives))]
        suited = {id(call) for pair in fitting for call in pair}
        yield from (pair for pair in pairs if not suited.issuperset(map(id, pair)))


def parts_of(calls: Mapping[int, Operation]) -> Iterator[tuple[int, int, Parcel, Parcel]]:
    """Of an all-to-all: each sender and receiver, with what the one sends and the other expects."""
    if not any(call.sends for call in calls.values()):
        return
    places = {rank: place for place, rank in enumerate(next(iter(calls.values())).members)}
    whole = {r: c for r, c in calls.items() if len(c.sends) == len(c.receives) == len(places)}
    for source, sender in whole.items():
        for destination, receiver in whole.items():
            sent, expected = sender.sends[places[destination]], receiver.receives[places[source]]
            yield source, destination, sent, expected


def breach_of_part(
    rule: Rule,
    subject: str,
    calls: Mapping[int, Operation],
    part: tuple[int, int, Parcel, Parcel],
    advice: str,
) -> Breach:
    source, destination, sent, expected = part
    sender, receiver = calls[source], calls[destination]
    steps: dict[int, tuple[Activity, ...]] = {source: (), destination: ()}
    steps[source] += (Activity(f"sent {_show(sent)} to rank {destination}", sender.site),)
    steps[destination] += (
        Activity(f"expected {_show(expected)} from rank {source}", receiver.site),
    )
    title = f"ranks disagree on the {subject} of all_to_all #{sender.number} of {sender.group}"
    return Breach(rule, title, steps, advice, calls)


def _show(parcel: Parcel) -> str:
    return f"{parcel[0]}{list(parcel[1])}"


def all_to_all_parts(evidence: Evidence) -> Iterator[Breach]:
    for calls in evidence.collectives:
        for part in parts_of(calls):
            _, _, sent, expected = part
            if _differ_in_format(sent, expected) and expected[2]:
                yield breach_of_part("number-format", "number format", calls, part, _ONE_DTYPE)
            elif sent[2] != expected[2]:
                advice = (
                    "What a rank expects from a peer must be what that peer sends it: "
                    "exchange the sizes first."
                )
                yield breach_of_part("all-to-all-splits", "splits", calls, part, advice)


def group_members(evidence: Evidence) -> Iterator[Breach]:
    rosters: dict[str, dict[int, Operation]] = {}
    for rank, calls in evidence.calls.items():
        for call in calls:
            if lanes.is_roster(call.lane):
                rosters.setdefault(call.lane, {}).setdefault(rank, call)
    for given in rosters.values():
        # Groups of one have no peer to confuse, and a mesh of one rank makes them. Beside a larger
        # group, one writes over the address of that group's first rank, and gloo may hang.
        are_alone = all(list(call.members) == [rank] for rank, call in given.items())
        if len({tuple(call.members) for call in given.values()}) > 1 and not are_alone:
            yield Breach(
                "group-members",
                "ranks disagree on the members of a new group",
                {
                    rank: (Activity(f"called new_group for {_roster(call)}", call.site),)
                    for rank, call in given.items()
                },
                "Every rank must call new_group for every group, in one order, member or not. "
                "A gloo group may pass use_local_synchronization=True instead.",
            )


def _roster(call: Operation) -> str:
    members = list(call.members)
    return name_ranks(members) if members == sorted(members) else f"ranks {members}, in that order"


def fsdp_modules(evidence: Evidence) -> Iterator[Breach]:
    for calls in evidence.collectives:
        modules = {r: c.module for r, c in calls.items() if c.module and c.module.wrapper == "FSDP"}
        pairs = [(a, b) for a, b in combinations(modules.values(), 2) if a.within == b.within]
        steps: dict[int, tuple[Activity, ...]] = {r: (called(call),) for r, call in calls.items()}
        has_two_names = any(a.name != b.name for a, b in pairs)
        if has_two_names or any(_are_two_models(a.root, b.root) for a, b in pairs):
            for rank, module in modules.items():
                if module.root and not has_two_names:
                    steps[rank] += (_sharded(module.root),)
            first = calls[min(calls)]
            yield Breach(
                "fsdp-modules",
                f"ranks disagree on the module behind collective #{first.number} of {first.group}",
                steps,
                "FSDP pairs calls by their order, so these ranks mix two modules' shards. "
                "Every rank must run the same modules in one order, even on an empty input.",
                calls,
            )


def _are_two_models(one: Sharding | None, other: Sharding | None) -> bool:
    """Ranks may shard one model from two lines, or after different others, but hardly both."""
    if one is None or other is None or one.number == other.number:
        return False
    return (list(map(tuple, one.stack)), one.repeat) != (
        list(map(tuple, other.stack)),
        other.repeat,
    )


def _sharded(root: Sharding) -> Activity:
    site = users_line([Frame(*line) for line in reversed(root.stack)])
    return Activity(f"whose root is from fully_shard #{root.number}", site)
