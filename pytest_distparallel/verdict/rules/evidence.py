"""What a rule is given: the calls of all ranks, paired with one another."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.history import History
from pytest_distparallel.protocol.messages import Finding
from pytest_distparallel.verdict.findings import Activity, Breach, describe
from pytest_distparallel.verdict.pairing import calls_made, unpaired_lanes
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.rule_names import Rule


def called(call: Operation, verb: str = "called") -> Activity:
    return Activity(f"{verb} {describe(call)}", call.site)


def breach_by(rule: Rule, title: str, paired: Mapping[int, Operation], advice: str) -> Breach:
    steps = {rank: (called(call),) for rank, call in paired.items()}
    return Breach(rule, title, steps, advice, paired)


@dataclass(frozen=True)
class Evidence:
    histories: Mapping[int, History]
    races: Mapping[int, Sequence[Finding]] = field(default_factory=dict)
    # Whether every rank got to its end, so that no call is missing.
    is_complete: bool = True
    allow: Collection[str] = ()

    @classmethod
    def of(cls, records: Sequence[RankRecord], allow: Collection[str] = ()) -> Evidence:
        """Without the calls that the backend objected to, or that were made out of step."""
        broken = {
            r.rank: [c for c in r.history.operations if c.issued in r.history.broken]
            for r in records
            if r.history.broken
        }
        places = {rank: {(c.lane, c.number) for c in calls} for rank, calls in broken.items()}
        dead = {record.rank for record in records if record.exited}
        # A test may expect the backend's error, but not that a peer dies of its call.
        objected = {
            (call.lane, call.number)
            for calls in broken.values()
            for call in calls
            if dead.isdisjoint(call.members)
        }
        at_failure = _tallies_as_they_fell_out_of_step(records)

        def sound(record: RankRecord) -> History:
            rank, history = record.rank, record.history
            # An error that only some members had leaves their group out of step.
            ends = {
                lanes.group_of(call.lane): history.broken[call.issued]
                for call in reversed(broken.get(rank, ()))
                if any((call.lane, call.number) not in places.get(m, ()) for m in call.members)
            }
            calls = [
                call
                for call in history.operations
                if call.issued <= history.trusted_until
                if call.issued <= ends.get(lanes.group_of(call.lane), math.inf)
                if (call.lane, call.number) not in objected
                if rank not in at_failure or call.number <= calls_made(at_failure, rank, call.lane)
            ]
            return replace(history, operations=calls)

        return cls(
            {record.rank: sound(record) for record in records},
            {record.rank: record.races for record in records},
            all(r.finished or (r.exited and r.exited.status == 0) for r in records),
            allow,
        )

    @cached_property
    def calls(self) -> dict[int, Sequence[Operation]]:
        """In the order in which each rank made them."""
        return {rank: self.histories[rank].operations for rank in sorted(self.histories)}

    @cached_property
    def _paired(self) -> list[list[tuple[int, Operation]]]:
        paired: dict[tuple[str, int], list[tuple[int, Operation]]] = {}
        for rank, calls in self.calls.items():
            for call in calls:
                if call.number:
                    paired.setdefault((call.lane, call.number), []).append((rank, call))
        return [calls for calls in paired.values() if len(calls) > 1]

    @cached_property
    def collectives(self) -> list[dict[int, Operation]]:
        """Each as the calls of its members, by rank, if two or more are known."""
        return [dict(calls) for calls in self._paired if calls[0][1].peer is None]

    @cached_property
    def transfers(self) -> list[tuple[Operation, Operation]]:
        """Each send with its receive, unless a receive from any source may have taken it."""
        unsure = {call.lane for _, call in self.open_receives}
        return [
            (first, second) if first.name == "send" else (second, first)
            for (_, first), (_, second), *_ in self._paired
            if first.peer is not None
            if lanes.with_source(first.lane, lanes.ANY_SOURCE) not in unsure
        ]

    @cached_property
    def open_receives(self) -> list[tuple[int, Operation]]:
        """Those from any source."""
        every = ((rank, call) for rank, calls in self.calls.items() for call in calls)
        return [(rank, call) for rank, call in every if call.peer == lanes.ANY_SOURCE]


def _tallies_as_they_fell_out_of_step(records: Sequence[RankRecord]) -> dict[int, Tally]:
    """Those of ranks that failed with calls left to make: their teardowns' calls pair wrongly."""
    failed = {r.rank: tally for r in records if r.failures and (tally := r.failures[0].tally)}
    tallies = {record.rank: record.tally for record in records if record.tally} | failed
    is_in_step = len(tallies) == len(records) and all(t.comparable for t in tallies.values())
    return {} if not failed or (is_in_step and not unpaired_lanes(tallies)) else failed


def ends_of(send: Operation, receive: Operation) -> dict[int, Operation]:
    return {send.members[0]: send, receive.members[1]: receive}
