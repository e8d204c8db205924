"""Finds the heart of a deadlock: ranks that wait for each other, or for one that has finished."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set

from pytest_distparallel.verdict.partings import Route, route_of
from pytest_distparallel.wire.calls import Operation

Waits = Mapping[int, Set[int]]


def knots(waits: Waits, oddity: Mapping[int, float]) -> list[set[int]]:
    """Each with the ranks that close it, the likeliest cause first. Other ranks wait behind these.

    A fault on one rank lies on every cycle, so the shortest will do. `waits` has no entry for a
    rank that has finished.
    """
    found = [cycle for rank in waits if (cycle := _shortest_cycle(rank, waits, oddity))]
    found += [{rank} for rank, peers in waits.items() if not peers]
    for ended in sorted(set().union(*waits.values()) - waits.keys()):
        found.append({ended, *(rank for rank, peers in waits.items() if ended in peers)})
    apart: list[set[int]] = []
    for knot in sorted(found, key=lambda k: (-max(oddity.get(r, 0) for r in k), len(k), min(k))):
        if all(map(knot.isdisjoint, apart)):
            apart.append(knot)
    return apart


def _shortest_cycle(start: int, waits: Waits, oddity: Mapping[int, float]) -> set[int]:
    paths, seen = [[start]], {start}
    for path in paths:
        peers = waits.get(path[-1], set())
        if start in peers:
            return set(path)
        for peer in sorted(peers - seen, key=lambda rank: (-oddity.get(rank, 0), rank)):
            seen.add(peer)
            paths.append([*path, peer])
    return set()


def lone_calls(recent: Mapping[int, Sequence[Operation]]) -> dict[int, Operation]:
    """Each rank's first call of a kind, and from a stack, that no other rank has made."""
    firsts = {
        rank: {_kind_of(call): call for call in reversed(calls) if call.number}
        for rank, calls in recent.items()
    }
    makers = Counter(kind for kinds in firsts.values() for kind in kinds)
    lone = {r: [c for kind, c in kinds.items() if makers[kind] == 1] for r, kinds in firsts.items()}
    return {rank: min(calls, key=lambda c: c.issued) for rank, calls in lone.items() if calls}


def _kind_of(call: Operation) -> Route:
    return call.name, *route_of(call)[1:]


def oddity_of(recent: Mapping[int, Sequence[Operation]]) -> dict[int, float]:
    """How each rank stands out: by a call that is its alone, or by being out of step in a group."""
    oddity = dict.fromkeys(recent, 0.0) | dict.fromkeys(lone_calls(recent), 1.0)
    made: dict[str, dict[int, dict[int, object]]] = {}
    members: dict[str, Sequence[int]] = {}
    for rank, calls in recent.items():
        for call in calls:
            if call.number and call.peer is None:
                members[call.lane] = call.members
                by_rank = made.setdefault(call.lane, {}).setdefault(call.number, {})
                by_rank[rank] = _kind_of(call), call.signature
    for lane, by_number in made.items():
        for number in sorted(by_number):
            ways = Counter(by_number[number].values())
            if len(ways) > 1:
                for rank, way in by_number[number].items():
                    oddity[rank] += (ways[way] == 1) * (1 - 1 / len(members[lane]))
                break
    return oddity
