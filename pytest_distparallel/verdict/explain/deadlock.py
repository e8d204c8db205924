"""Tells of a deadlock: first the ranks that cause it, then in a line those that wait behind.

A fault on one rank lies on every cycle of waits, so the shortest is shown. Ranks are ordered by how
they stand out: by a call that no other has made, or by being alone in their group's first
disagreement.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.verdict import deadlock
from pytest_distparallel.verdict.explain.last_calls import Route, route_of
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.findings import Activity
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.wording import fold, name_ranks

# Further knots are shown while they fit in so many rows.
_MOST_ROWS = 4
_MOST_COORDINATES = 4


@dataclass(frozen=True)
class Heart:
    # The ranks that it is made of, the likeliest cause first.
    ranks: Sequence[int]
    # A table of all ranks, and what singles those out.
    text: str


def heart_of(
    records: Sequence[RankRecord],
    rows: Mapping[int, Activity],
    stuck: Mapping[int, Operation],
    narrator: Narrator,
) -> Heart:
    """`rows` says what each rank is doing, unless that has been told as a failure."""
    positions = {r.rank: r.position for r in records if r.position and not r.exited}
    waits = deadlock.who_waits_for_whom(positions, stuck)
    recent = {record.rank: record.recent_calls for record in records}
    oddity = oddity_of(recent, stuck)
    alike = fold(rows)
    first: dict[Activity, list[int]] = {}
    others: set[int] = set()
    for knot in knots(waits, oddity):
        added = _rows_of(knot, rows, alike, waits, oddity)
        if first and len(first | added) > _MOST_ROWS and not narrator.is_verbose:
            others.update(rank for ranks in added.values() for rank in ranks)
        else:
            first |= {row: sorted({*ranks, *first.get(row, ())}) for row, ranks in added.items()}
    heart = [r for ranks in first.values() for r in sorted(ranks, key=lambda r: -oddity[r])]
    rest = {rank: row for rank, row in rows.items() if rank not in heart}
    if narrator.is_verbose:
        after = [(ranks, _behind(row, ranks[0] in stuck)) for row, ranks in fold(rest).items()]
    else:
        after = _in_short(rest, stuck.keys() & others, stuck.keys() - others)
    parts = [
        narrator.align([(ranks, (row,)) for row, ranks in first.items()]),
        narrator.align([(ranks, (row,)) for ranks, row in after]),
        _coordinates(first, records),
        _lone_call(heart, recent, narrator),
    ]
    return Heart(heart, "\n".join(filter(None, parts)))


def _rows_of(
    knot: set[int],
    rows: Mapping[int, Activity],
    alike: Mapping[Activity, list[int]],
    waits: Waits,
    oddity: Mapping[int, float],
) -> dict[Activity, list[int]]:
    """With the others that they wait for, if those are in the same calls or have finished."""
    needed = knot.union(*(waits.get(rank, ()) for rank in knot))
    ranks = needed & {r for rank in knot & waits.keys() & rows.keys() for r in alike[rows[rank]]}
    ranks |= needed & (rows.keys() - waits.keys())
    folded = fold({rank: rows[rank] for rank in sorted(ranks)})

    def likelihood(row: Activity) -> tuple[float, ...]:
        # Two rows that tell of all ranks are read at a glance, and best with the call first.
        if len(folded) == 2 and ranks == rows.keys() and (len(ranks) == 2 or ranks - waits.keys()):
            return (row.site is None,)
        return -max(oddity[r] for r in folded[row]), row.site is not None, len(folded[row])

    return {row: folded[row] for row in sorted(folded, key=likelihood)}


def _behind(row: Activity, is_waiting: bool) -> Activity:
    return Activity(f"{row.doing}, behind those above", row.site) if is_waiting else row


def _in_short(
    rows: Mapping[int, Activity], in_other_knots: set[int], behind: set[int]
) -> list[tuple[list[int], Activity]]:
    """A line for each of these, and for the ranks that do not wait."""
    lines = []
    for ranks, summary in (
        (in_other_knots, "waits in deadlocks of their own, which -v shows"),
        (behind, "waits in other calls, behind those above"),
        (rows.keys() - in_other_knots - behind, "finished the test"),
    ):
        if alike := fold({rank: rows[rank] for rank in sorted(rows.keys() & ranks)}):
            row = _behind(next(iter(alike)), ranks is behind)
            lines.append(
                (sorted(rows.keys() & ranks), row if len(alike) == 1 else Activity(summary))
            )
    return lines


def _coordinates(rows: Mapping[Activity, Sequence[int]], records: Sequence[RankRecord]) -> str:
    meshes = {r.rank: r.position.mesh for r in records if r.position and r.position.mesh}
    # One rank of each row comes before a second of any.
    ranks = sorted((row.index(r), place, r) for place, row in enumerate(rows.values()) for r in row)
    shown = [f"rank {rank} is ({meshes[rank]})" for _, _, rank in ranks if rank in meshes]
    return f"In the mesh, {'; '.join(shown[:_MOST_COORDINATES])}." if shown else ""


def _lone_call(
    heart: Sequence[int], recent: Mapping[int, Sequence[Operation]], narrator: Narrator
) -> str:
    """Of two ranks, or of ranks that each have their own code, it would say nothing."""
    lone = lone_calls(recent)
    if len(recent) < 3 or len(lone) != 1 or not lone.keys() <= set(heart):
        return ""
    ((rank, call),) = lone.items()
    place = f" at {narrator.place(call.site)}" if call.site else ""
    return f"Only {name_ranks([rank])} has made a call like its {call.name}{place}."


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


def oddity_of(
    recent: Mapping[int, Sequence[Operation]], stuck: Mapping[int, Operation]
) -> dict[int, float]:
    """How much each rank stands out, by a call that is its alone or by being out of step."""
    oddity = dict.fromkeys(recent, 0.0)
    for rank, call in lone_calls(recent).items():
        oddity[rank] += 1 + (rank in stuck and _kind_of(stuck[rank]) == _kind_of(call))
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
                    oddity[rank] += 0.9 / len(odd)
                break
    return oddity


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
