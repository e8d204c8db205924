"""Proves that ranks cannot proceed.

It plays forward the calls that blocked ranks have issued, in the order of each stream and group. A
slow transfer has its partner, so it is no deadlock. A wait for a key is stuck if no rank has
written one of that name. Such a wait, or one for a future, must stand for a second, as an answer
may be on its way where no probe sees it. No backend's watchdog is used, since xccl has none.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.messages import Position
from pytest_distparallel.verdict.pairing import calls_made, is_comparable, unclaimed_sends


class Simulation:
    """Plays forward everything that the ranks have issued, as far as it can go."""

    def __init__(self, positions: Mapping[int, Position]) -> None:
        self._tallies = {rank: position.tally for rank, position in positions.items()}
        self._keys = [position.keys for position in positions.values()]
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
        if lane == lanes.FUTURE:
            return False
        if lane == lanes.STORE:
            return any(keys is None or _has_key(keys, operation.data) for keys in self._keys)
        if operation.peer == lanes.ANY_SOURCE:
            return unclaimed_sends(tallies, rank, lane) > 0
        if operation.name == "send":
            destination = operation.members[1]
            if calls_made(tallies, destination, lanes.with_source(lane, lanes.ANY_SOURCE)):
                return True
        return all(self._takes_part(member, operation) for member in operation.members)

    def missing_from(self, rank: int, operation: Operation) -> set[int]:
        """The other ranks for which a call that cannot complete is waiting."""
        if operation.lane == lanes.STORE or operation.peer == lanes.ANY_SOURCE:
            return self._tallies.keys() - {rank}
        return {m for m in operation.members if m != rank and not self._takes_part(m, operation)}

    def _takes_part(self, member: int, operation: Operation) -> bool:
        if calls_made(self._tallies, member, operation.lane) < operation.number:
            return False
        theirs = self._by_number.get((member, operation.lane, operation.number))
        if theirs is None:
            return True
        stream = self._streams[member]
        held_up_from = stream[-1][1] if stream else math.inf
        agrees = operation.peer is not None or theirs.signature == operation.signature
        return agrees and theirs.issued <= held_up_from and not self.ahead_of(member, theirs)


def _has_key(written: Sequence[str], key: str) -> bool:
    """In any store, and under any prefix."""
    return any(f"/{each}".endswith(f"/{key}") or key.endswith(f"/{each}") for each in written)


def stuck_operations(positions: Mapping[int, Position]) -> dict[int, Operation]:
    """For each waiting rank, an operation that can never complete. Empty unless that is provable.

    `positions` must be the detailed answers of all ranks.
    """
    tallies = {rank: position.tally for rank, position in positions.items()}
    if not (all(position.blocked for position in positions.values()) and is_comparable(tallies)):
        return {}
    simulation = Simulation(positions)
    stuck: dict[int, Operation] = {}
    for rank, position in positions.items():
        for needed in position.waits:
            never = [issued for issued in needed if not simulation.can_complete(rank, issued)]
            if not never:
                return {}
            first = simulation.by_id[rank][min(never)]
            stuck.setdefault(rank, simulation.ahead_of(rank, first) or first)
    return stuck


def who_waits_for_whom(
    positions: Mapping[int, Position], stuck: Mapping[int, Operation]
) -> dict[int, set[int]]:
    simulation = Simulation(positions)
    return {rank: simulation.missing_from(rank, call) for rank, call in stuck.items()}
