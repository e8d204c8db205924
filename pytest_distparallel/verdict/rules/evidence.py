"""What a rule is given, and what it finds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pytest_distparallel.verdict.activities import Activity, describe
from pytest_distparallel.verdict.pairing import spoiled_groups
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.wire import lanes
from pytest_distparallel.wire.calls import History, Operation, Race


@dataclass(frozen=True)
class Breach:
    title: str
    # What each rank at fault did, a line for each step.
    steps: Mapping[int, Sequence[Activity]]
    advice: str
    # The calls, if they are paired with one another.
    paired: Mapping[int, Operation] = field(default_factory=dict)

    @classmethod
    def of(cls, title: str, paired: Mapping[int, Operation], advice: str) -> Breach:
        return cls(title, {rank: (called(call),) for rank, call in paired.items()}, advice, paired)


def called(call: Operation, verb: str = "called") -> Activity:
    return Activity(f"{verb} {describe(call)}", call.site)


@dataclass(frozen=True)
class Evidence:
    # From the start of the test, with no gap.
    histories: Mapping[int, History]
    # The last calls of ranks that hang or died, which may come long after their histories end.
    recent: Mapping[int, Sequence[Operation]] = field(default_factory=dict)
    races: Mapping[int, Sequence[Race]] = field(default_factory=dict)
    # Whether every rank finished, and no call is missing.
    is_complete: bool = True

    @classmethod
    def of(cls, records: Sequence[RankRecord]) -> Evidence:
        """Without the calls that broke off, nor any of a group whose counts that has spoiled."""
        tallies = {record.rank: record.tally for record in records if record.tally}
        spoiled = spoiled_groups(tallies)
        broken = {tuple(place) for tally in tallies.values() for place in tally.broken or ()}

        def sound(calls: Iterable[Operation]) -> list[Operation]:
            return [
                call
                for call in calls
                if spoiled is not None and lanes.group_of(call.lane) not in spoiled
                if (call.lane, call.number) not in broken
            ]

        return cls(
            {
                r.rank: replace(h, operations=sound(h.operations))
                for r in records
                if (h := r.history)
            },
            {record.rank: sound(record.recent_calls) for record in records},
            {record.rank: record.races for record in records},
            all(r.finished and not (r.history and r.history.left_out) for r in records),
        )

    @cached_property
    def calls(self) -> dict[int, list[Operation]]:
        """All that are known, in the order in which each rank made them."""
        merged = {}
        for rank in sorted({*self.histories, *self.recent}):
            earlier = self.histories.get(rank, History()).operations
            by_id = {call.issued: call for call in (*earlier, *self.recent.get(rank, ()))}
            merged[rank] = [by_id[issued] for issued in sorted(by_id)]
        return merged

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


def ends_of(send: Operation, receive: Operation) -> dict[int, Operation]:
    return {send.members[0]: send, receive.members[1]: receive}
