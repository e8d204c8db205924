"""Which ranks are at fault, which only felt another's fault, and what an xfail excuses."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.messages import Exited, Expectation, PhaseResult
from pytest_distparallel.verdict.pairing import calls_made, unpaired_lanes
from pytest_distparallel.verdict.records import Ending, RankRecord, Results


@dataclass(frozen=True)
class Blame:
    # Failures that are no knock-on: those that an xfail excuses, and the rest.
    expected: Results
    unexpected: Results
    deaths: Mapping[int, Exited]
    # Ranks that never finished, other than those that wait for a peer that ended.
    hung: frozenset[int]
    # Ranks whose death, hang, unmatched calls or breach of a rule nothing excuses.
    unexcused: frozenset[int]
    # The reason of an xfail that excused something.
    excuse: str | None

    @property
    def is_red(self) -> bool:
        return bool(self.unexpected or self.unexcused)

    def may_follow(self, failure: PhaseResult) -> bool:
        """A death also raises in waits that we cannot see, such as a store's."""
        return bool(self.deaths) and "RuntimeError" in failure.raised


def assign(records: Sequence[RankRecord], late: Expectation | None, ending: Ending | None) -> Blame:
    """`late` is a marker that no rank has. With no `ending`, ranks at work are left out."""
    by_rank = {record.rank: record for record in records}
    deaths = {record.rank: record.exited for record in records if record.exited}
    causes = _causes(by_rank)
    excused = [(rank, result, excuse_for(result, late)) for rank, result in causes]
    hung = _hung(by_rank, late, ending) if ending else frozenset()
    at_fault = {*deaths, *hung}
    if ending and ending.unpaired:
        at_fault.update(_clean_tallies(records))
    covers = {rank: blanket_excuse(by_rank[rank], late) for rank in sorted(at_fault)}
    if ending:
        everyone = by_rank | {record.rank: record for record in ending.allowed_deaths}
        for rank in sorted({rank for breach in ending.breaches for rank in breach.steps}):
            covers.setdefault(rank, _excuse_for_a_breach(everyone[rank], late))
    reasons = [*(reason for _, _, reason in excused), *covers.values()]
    return Blame(
        [(rank, result) for rank, result, reason in excused if reason is not None],
        [(rank, result) for rank, result, reason in excused if reason is None],
        deaths,
        hung,
        frozenset(rank for rank, reason in covers.items() if reason is None),
        next((reason for reason in reasons if reason is not None), None),
    )


def excuse_for(failure: PhaseResult, late: Expectation | None) -> str | None:
    # pytest has applied the rank's own markers.
    if failure.outcome == "xfailed":
        return failure.xfail_reason
    # What raised nothing is the harness's complaint, such as that the test was never collected.
    if late is None or not failure.raised:
        return None
    return late.reason if late.raises is None or {*late.raises} & {*failure.raised} else None


def blanket_excuse(record: RankRecord, late: Expectation | None) -> str | None:
    """The reason of a marker that names no exception, and so covers a death or a hang too."""
    for expectation in (record.expectation, late):
        if expectation and expectation.raises is None:
            return expectation.reason
    return None


def _excuse_for_a_breach(record: RankRecord, late: Expectation | None) -> str | None:
    """`pytest.xfail()` and unittest's `expectedFailure` name no exception either."""
    given = (f.xfail_reason for f in record.failures if f.outcome == "xfailed" and f.is_imperative)
    return next(given, blanket_excuse(record, late))


def _causes(records: Mapping[int, RankRecord]) -> Results:
    causes = [(rank, result) for rank, record in records.items() for result in record.failures]
    ended = {rank for rank, record in records.items() if record.exited}
    ended.update(rank for rank, result in causes if not result.awaited)
    while knock_ons := [
        (rank, result) for rank, result in causes if _is_knock_on(rank, result, records, ended)
    ]:
        ended.update(rank for rank, _ in knock_ons)
        causes = [cause for cause in causes if cause not in knock_ons]
    return causes


def _is_knock_on(
    rank: int, failure: PhaseResult, records: Mapping[int, RankRecord], ended: set[int]
) -> bool:
    # Any new group is made through the store, which rank 0 serves.
    has_lost_store = 0 in records and records[0].exited is not None
    if has_lost_store and any(lanes.is_creation(call.lane) for call in failure.awaited):
        return True
    # After its first failure a rank is out of step, and its counts mean nothing.
    is_first = failure is records[rank].failures[0]
    return any(
        not is_first or _abandoned(operation, records[peer])
        for operation in failure.awaited
        for peer in _peers(rank, operation, records)
        if peer in ended
    )


def _abandoned(operation: Operation, peer: RankRecord) -> bool:
    """For a peer that ended. If it did its part and is still there, the cause is another."""
    groups = peer.finished.groups if peer.finished else None
    if groups is not None and not any(group in operation.lane for group in groups):
        return True
    tally = next((failure.tally for failure in peer.failures), None)
    if peer.exited or tally is None:
        return True
    return calls_made({peer.rank: tally}, peer.rank, operation.lane) < operation.number


def _peers(rank: int, operation: Operation, everyone: Iterable[int]) -> list[int]:
    members = everyone if operation.peer == lanes.ANY_SOURCE else operation.members
    return [member for member in members if member != rank]


def _hung(
    records: Mapping[int, RankRecord], late: Expectation | None, ending: Ending
) -> frozenset[int]:
    waits_for = {
        rank: {
            peer
            for operation in _awaited(record, ending)
            for peer in _peers(rank, operation, records)
        }
        for rank, record in records.items()
        if record.is_busy
    }
    ended = {rank for rank, record in records.items() if record.ended_badly}
    for rank, peers in waits_for.items():
        peers.update(_left_waiting_by(records[rank], records, ended))

    def release_those_who_wait() -> None:
        while released := [rank for rank, peers in waits_for.items() if peers & ended]:
            for rank in released:
                ended.add(rank)
                del waits_for[rank]

    release_those_who_wait()
    # A hang that is expected holds up other ranks as a failure does.
    expected = {rank for rank in waits_for if blanket_excuse(records[rank], late) is not None}
    waits_for = {rank: peers for rank, peers in waits_for.items() if rank not in expected}
    ended |= expected
    release_those_who_wait()
    return frozenset({*expected, *waits_for})


def _awaited(record: RankRecord, ending: Ending) -> Sequence[Operation]:
    if record.rank in ending.stuck:
        return [ending.stuck[record.rank]]
    position = record.position
    if position is None:
        return []
    needed = {issued for wait in position.waits for issued in wait}
    return [operation for operation in position.operations if operation.issued in needed]


def _left_waiting_by(
    record: RankRecord, records: Mapping[int, RankRecord], ended: set[int]
) -> list[int]:
    """The peers that ended without making a call that this rank has outstanding.

    A wait on a future, one with a timeout and a loop that polls show in no other way.
    """
    position = record.position
    return [
        peer
        for operation in (position.operations if position else ())
        if position and operation.issued in position.outstanding
        for peer in _peers(record.rank, operation, records)
        if peer in ended and _abandoned(operation, records[peer])
        if not made_before_dying(operation, records[peer])
    ]


def made_before_dying(operation: Operation, peer: RankRecord) -> bool:
    last_calls = peer.recent_calls if peer.exited else ()
    return any(c.lane == operation.lane and c.number >= operation.number for c in last_calls)


def _clean_tallies(records: Sequence[RankRecord]) -> dict[int, Tally]:
    return {r.rank: r.finished.tally for r in records if r.finished and not r.ended_badly}


def has_unpaired_calls(records: Sequence[RankRecord]) -> bool:
    """Among the ranks that finished without a failure. The others explain their own absence."""
    tallies = _clean_tallies(records)
    are_all = len(tallies) == len(records)
    return bool(unpaired_lanes({r: _counts_among(tallies, t, are_all) for r, t in tallies.items()}))


def _counts_among(ranks: Collection[int], tally: Tally, are_all: bool) -> Tally:
    """Calls that differ are for a rule to find, so the checksums are left out."""
    kept = {}
    for lane, (members, calls, _) in tally.lanes.items():
        present = [member for member in members if are_all or member in ranks]
        if len(present) == len(members) or not lanes.is_transfer(lane):
            kept[lane] = present, calls, 0
        elif lanes.ANY_SOURCE in members:
            # It may have been meant for a send that was never made.
            return replace(tally, comparable=False, broken=None)
    return replace(tally, lanes=kept)
