"""Decides whether ranks can proceed, and whether their communication paired up. Pure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from pytest_distparallel.wire import lanes
from pytest_distparallel.wire.messages import Operation, Position, Tally


def _calls(tallies: Mapping[int, Tally], rank: int, lane: str) -> int:
    entry = tallies[rank].lanes.get(lane) if rank in tallies else None
    return entry[1] if entry else 0


def _unclaimed_sends(tallies: Mapping[int, Tally], destination: int, lane: str) -> int:
    """Sends to a rank, with a lane's group and tag, that no receive from a named source takes."""
    total = 0
    for source in tallies:
        named = lanes.with_source(lane, source)
        total += max(0, _calls(tallies, source, named) - _calls(tallies, destination, named))
    return total


class _Simulation:
    """Plays forward everything that the ranks have issued, as far as it can go."""

    def __init__(self, positions: Mapping[int, Position]) -> None:
        self._tallies = {rank: position.tally for rank, position in positions.items()}
        self.by_id = {
            rank: {operation.issued: operation for operation in position.operations}
            for rank, position in positions.items()
        }
        self._by_number = {
            (rank, operation.lane, operation.number): operation
            for rank, position in positions.items()
            for operation in position.operations
        }
        # What each device's stream has yet to get through, the next one last.
        self._streams = {
            rank: sorted(position.queued, key=lambda entry: entry[1], reverse=True)
            for rank, position in positions.items()
        }
        # The same for each of the backend's own queues.
        self._queues: dict[int, dict[str, list[Operation]]] = {rank: {} for rank in positions}
        for rank, position in positions.items():
            for operation in reversed(position.operations):
                if operation.queue is not None:
                    self._queues[rank].setdefault(operation.queue, []).append(operation)
        while any(self._advance(rank) for rank in positions):
            pass

    def _advance(self, rank: int) -> bool:
        stream, advanced = self._streams[rank], False
        while stream and self.can_complete(rank, stream[-1][0]):
            stream.pop()
            advanced = True
        for queue in self._queues[rank].values():
            while queue and self.can_complete(rank, queue[-1].issued):
                queue.pop()
                advanced = True
        return advanced

    def ahead_of(self, rank: int, operation: Operation) -> Operation | None:
        """The call of an earlier batch that keeps this one from starting."""
        queue = self._queues[rank].get(operation.queue or "")
        return queue[-1] if queue and queue[-1].batch < operation.batch else None

    def can_complete(self, rank: int, issued: int) -> bool:
        operation = self.by_id[rank].get(issued)
        if operation is None:
            return True
        tallies, lane = self._tallies, operation.lane
        if operation.peer == lanes.ANY_SOURCE:
            return _unclaimed_sends(tallies, rank, lane) > 0
        if operation.name == "send":
            destination = operation.members[1]
            if _calls(tallies, destination, lanes.with_source(lane, lanes.ANY_SOURCE)):
                return True
        return all(self._takes_part(member, operation) for member in operation.members)

    def _takes_part(self, member: int, operation: Operation) -> bool:
        if _calls(self._tallies, member, operation.lane) < operation.number:
            return False
        theirs = self._by_number.get((member, operation.lane, operation.number))
        if theirs is None:
            return True
        stream = self._streams[member]
        held_up_from = stream[-1][1] if stream else math.inf
        agrees = operation.peer is not None or theirs.signature == operation.signature
        return agrees and theirs.issued <= held_up_from and not self.ahead_of(member, theirs)


def stuck_operations(positions: Mapping[int, Position]) -> dict[int, Operation]:
    """For each waiting rank, an operation that can never complete. Empty unless that is provable.

    `positions` must be the detailed answers of all ranks.
    """
    if not all(position.blocked and position.tally.comparable for position in positions.values()):
        return {}
    simulation = _Simulation(positions)
    stuck: dict[int, Operation] = {}
    for rank, position in positions.items():
        for needed in position.waits:
            never = [issued for issued in needed if not simulation.can_complete(rank, issued)]
            if not never:
                return {}
            first = simulation.by_id[rank][min(never)]
            stuck.setdefault(rank, simulation.ahead_of(rank, first) or first)
    return stuck


def unpaired_lanes(tallies: Mapping[int, Tally]) -> set[str]:
    """The lanes in which ranks that have all finished made different calls."""
    if not all(tally.comparable for tally in tallies.values()):
        return set()
    unpaired = set()
    for lane, members in {n: e[0] for t in tallies.values() for n, e in t.lanes.items()}.items():
        if lanes.is_transfer(lane):
            destination, any_source = members[1], lanes.with_source(lane, lanes.ANY_SOURCE)
            if open_receives := _calls(tallies, destination, any_source):
                if open_receives != _unclaimed_sends(tallies, destination, lane):
                    unpaired.add(lane)
                continue
            if lane == any_source:
                continue
        entries = [tallies[m].lanes.get(lane) if m in tallies else None for m in members]
        if len({tuple(entry[1:]) if entry else (0, 0) for entry in entries}) > 1:
            unpaired.add(lane)
    return unpaired


def leftovers(positions: Mapping[int, Position]) -> dict[int, Operation]:
    """Each finished rank's first operation that some peer never issued."""
    tallies = {rank: position.tally for rank, position in positions.items()}
    unpaired = unpaired_lanes(tallies)
    found: dict[int, Operation] = {}
    for rank, position in positions.items():
        for operation in position.operations:
            counts = (_calls(tallies, member, operation.lane) for member in operation.members)
            if operation.lane in unpaired and operation.number > min(counts):
                found.setdefault(rank, operation)
    return found


def first_mismatch(operations: Mapping[int, Iterable[Operation]]) -> dict[int, Operation]:
    """The earliest calls that were paired with one another yet cannot work together, by rank."""
    paired: dict[tuple[str, int], dict[int, Operation]] = {}
    for rank, issued in operations.items():
        for operation in issued:
            paired.setdefault((operation.lane, operation.number), {})[rank] = operation
    mismatches = [calls for calls in paired.values() if _clash(list(calls.values()))]
    return min(mismatches, key=lambda calls: min(o.issued for o in calls.values()), default={})


def _clash(calls: list[Operation]) -> bool:
    if calls[0].peer is None:
        return len({call.signature for call in calls}) > 1
    sizes = {call.name: int(call.signature) for call in calls}
    # A receive may offer more room than the message needs.
    return len(sizes) == 2 and sizes["send"] > sizes["recv"]
