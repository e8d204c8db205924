"""Whether the ranks' calls pair up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.messages import Position


def calls_made(tallies: Mapping[int, Tally], rank: int, lane: str) -> int:
    entry = tallies[rank].lanes.get(lane) if rank in tallies else None
    return entry[1] if entry else 0


def unclaimed_sends(tallies: Mapping[int, Tally], destination: int, lane: str) -> int:
    """Sends to a rank, with a lane's group and tag, that no receive from a named source takes."""
    total = 0
    for source in tallies:
        named = lanes.with_source(lane, source)
        total += max(
            0, calls_made(tallies, source, named) - calls_made(tallies, destination, named)
        )
    return total


def spoiled_groups(tallies: Mapping[int, Tally]) -> set[str] | None:
    """Those in which a wait raised on some members only. None if no group can be trusted."""
    if any(not tally.comparable and not tally.broken for tally in tallies.values()):
        return None
    broken = {rank: {tuple(place) for place in t.broken or ()} for rank, t in tallies.items()}
    return {
        lanes.group_of(lane)
        for tally in tallies.values()
        for lane, number in tally.broken or ()
        if lane not in tally.lanes
        or any((lane, number) not in broken.get(member, ()) for member in tally.lanes[lane][0])
    }


def is_comparable(tallies: Mapping[int, Tally]) -> bool:
    return spoiled_groups(tallies) == set()


def has_unanswered_call(position: Position, tallies: Mapping[int, Tally]) -> bool:
    return any(
        calls_made(tallies, member, operation.lane) < operation.number
        for operation in position.operations
        if operation.issued in position.outstanding
        for member in operation.members
    )


def _lanes_at_odds(tallies: Mapping[int, Tally], spoiled: set[str]) -> set[str]:
    """After an error on some ranks, calls may rightly be missing, but not of different kinds."""
    checksums: dict[tuple[str, int], set[int]] = {}
    for tally in tallies.values():
        for lane, (_, calls, checksum) in tally.lanes.items():
            if lanes.group_of(lane) not in spoiled:
                checksums.setdefault((lane, calls), set()).add(checksum)
    return {lane for (lane, _), found in checksums.items() if len(found) > 1}


def unpaired_lanes(tallies: Mapping[int, Tally]) -> set[str]:
    """The lanes in which ranks that have all finished made different calls."""
    if (spoiled := spoiled_groups(tallies)) != set():
        return _lanes_at_odds(tallies, spoiled) if spoiled else set()
    unpaired = set()
    for lane, members in {n: e[0] for t in tallies.values() for n, e in t.lanes.items()}.items():
        if lanes.is_transfer(lane):
            destination, any_source = members[1], lanes.with_source(lane, lanes.ANY_SOURCE)
            if open_receives := calls_made(tallies, destination, any_source):
                if open_receives != unclaimed_sends(tallies, destination, lane):
                    unpaired.add(lane)
                continue
            if lane == any_source:
                continue
        entries = [tallies[m].lanes.get(lane) if m in tallies else None for m in members]
        if len({tuple(entry[1:]) if entry else (0, 0) for entry in entries}) > 1:
            unpaired.add(lane)
    return unpaired


def has_only_spare_receives(tallies: Mapping[int, Tally]) -> bool:
    """Whether some calls do not pair up, but only receives: all that was sent has arrived."""
    members = {name: entry[0] for tally in tallies.values() for name, entry in tally.lanes.items()}

    def is_spare(lane: str) -> bool:
        if not lanes.is_transfer(lane):
            return False
        destination = members[lane][1]
        open_receives = calls_made(tallies, destination, lanes.with_source(lane, lanes.ANY_SOURCE))
        return unclaimed_sends(tallies, destination, lane) <= open_receives

    unpaired = unpaired_lanes(tallies)
    return bool(unpaired) and all(map(is_spare, unpaired))


def leftovers(
    calls: Mapping[int, Iterable[Operation]], tallies: Mapping[int, Tally]
) -> dict[int, Operation]:
    """Each rank's first operation that some peer never issued."""
    unpaired = unpaired_lanes(tallies)
    found: dict[int, Operation] = {}
    for rank, operations in calls.items():
        for operation in operations:
            counts = (calls_made(tallies, member, operation.lane) for member in operation.members)
            if operation.lane in unpaired and operation.number > min(counts):
                found.setdefault(rank, operation)
    return found


def first_mismatch(operations: Mapping[int, Iterable[Operation]]) -> dict[int, Operation]:
    """The earliest calls that were paired with one another yet cannot work together, by rank."""
    paired: dict[tuple[str, int], dict[int, Operation]] = {}
    for rank, issued in operations.items():
        for operation in issued:
            paired.setdefault((operation.lane, operation.number), {})[rank] = operation
    mismatches = [calls for calls in paired.values() if clash(list(calls.values()))]
    return min(mismatches, key=lambda calls: min(o.issued for o in calls.values()), default={})


def clash(calls: list[Operation]) -> bool:
    """Whether calls that are paired with one another cannot work together."""
    if calls[0].peer is None:
        return len({call.signature for call in calls}) > 1
    sizes = {call.name: int(call.signature) for call in calls}
    # A receive may offer more room than the message needs.
    return len(sizes) == 2 and sizes["send"] > sizes["recv"]
