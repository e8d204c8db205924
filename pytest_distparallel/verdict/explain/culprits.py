"""Finds the ranks that cause a deadlock, among all that wait.

Ranks are suspected for standing out: by a call that no other has made, or by being alone in their
group's first disagreement.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set

from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.verdict.explain.last_calls import Route, route_of

Waits = Mapping[int, Set[int]]


def cycles(waits: Waits, suspicion: Mapping[int, float]) -> list[set[int]]:
    """Each with the ranks that close it, the likeliest cause first. Other ranks wait behind these.

    A fault on one rank lies on every cycle, so the shortest will do. `waits` has no entry for a
    rank that has finished.
    """
    found = [cycle for rank in waits if (cycle := _shortest_cycle(rank, waits, suspicion))]
    found += [{rank} for rank, peers in waits.items() if not peers]
    for ended in sorted(set().union(*waits.values()) - waits.keys()):
        found.append({ended, *(rank for rank, peers in waits.items() if ended in peers)})
    apart: list[set[int]] = []
    for cycle in sorted(
        found, key=lambda k: (-max(suspicion.get(r, 0) for r in k), len(k), min(k))
    ):
        if all(map(cycle.isdisjoint, apart)):
            apart.append(cycle)
    return apart


def _shortest_cycle(start: int, waits: Waits, suspicion: Mapping[int, float]) -> set[int]:
    paths, seen = [[start]], {start}
    for path in paths:
        peers = waits.get(path[-1], set())
        if start in peers:
            return set(path)
        for peer in sorted(peers - seen, key=lambda rank: (-suspicion.get(rank, 0), rank)):
            seen.add(peer)
            paths.append([*path, peer])
    return set()


def lone_calls(recent: Mapping[int, Sequence[Operation]]) -> dict[int, Operation]:
    """Each rank's first collective of a kind, and from a stack, that no other rank has made."""
    firsts = {
        rank: {
            _kind_of(call): call for call in reversed(calls) if call.number and call.peer is None
        }
        for rank, calls in recent.items()
    }
    makers = Counter(kind for kinds in firsts.values() for kind in kinds)
    lone = {r: [c for kind, c in kinds.items() if makers[kind] == 1] for r, kinds in firsts.items()}
    return {rank: min(calls, key=lambda c: c.issued) for rank, calls in lone.items() if calls}


def _kind_of(call: Operation) -> Route:
    return call.name, *route_of(call)[1:]


def suspicion_of(
    recent: Mapping[int, Sequence[Operation]], stuck: Mapping[int, Operation]
) -> dict[int, float]:
    """How much each rank stands out, by a call that is its alone or by being out of step."""
    suspicion = dict.fromkeys(recent, 0.0)
    for rank, call in lone_calls(recent).items():
        suspicion[rank] += 1 + (rank in stuck and _kind_of(stuck[rank]) == _kind_of(call))
    kinds = {rank: [_kind_of(call) for call in calls] for rank, calls in recent.items()}
    # For each lane of collectives and each number in it, where that call is among a rank's.
    places: dict[str, dict[int, dict[int, int]]] = {}
    starts: dict[str, dict[int, int]] = {}
    for rank, calls in recent.items():
        for place, call in enumerate(calls):
            if call.number and call.peer is None:
                places.setdefault(call.lane, {}).setdefault(call.number, {})[rank] = place
                starts[call.lane] = dict.fromkeys(recent.keys() & call.members, -1)
    for lane, by_number in places.items():
        for number, here in sorted(by_number.items()):
            ways = {r: (kinds[r][place], recent[r][place].signature) for r, place in here.items()}
            takers = Counter(ways.values())
            before = by_number.get(number - 1, starts[lane] if number == 1 else {})
            odd = [rank for rank, way in ways.items() if takers[way] == 1 and len(takers) > 1]
            if odd := odd or _went_past(kinds, before, here):
                for rank in odd:
                    # Less than for a lone call, which has no other explanation.
                    suspicion[rank] += 0.9 / len(odd)
                break
    return suspicion


def _went_past(
    kinds: Mapping[int, Sequence[Route]], before: Mapping[int, int], here: Mapping[int, int]
) -> list[int]:
    """The ranks that did all that a peer did between two calls of a group, and then more."""
    since = {rank: kinds[rank][place + 1 : here.get(rank)] for rank, place in before.items()}
    arrived = [since[rank] for rank in here if rank in since]
    shortest = min(arrived, key=len, default=None)
    if shortest is None:
        return []
    return [
        r
        for r, own in since.items()
        if len(own) > len(shortest) and own[: len(shortest)] == shortest
    ]
