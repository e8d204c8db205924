"""Whether ranks that are tearing down or exiting are at work, and so worth waiting for."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.verdict.deadlock import stuck_operations
from pytest_distparallel.verdict.pairing import unpaired_lanes
from pytest_distparallel.verdict.records import RankRecord

# After so many seconds, the user is told who is waited for.
NOTICE_AFTER = 2.0


def is_tearing_down(record: RankRecord, order: m.Order) -> bool:
    """Whether it is at work on a teardown. One that holds the GIL cannot say so."""
    position = record.position
    has_begun = not isinstance(order, m.RunTest) or record.failures or record.is_unwinding
    is_waiting = position and (position.blocked or position.awaited)
    return bool(record.is_busy and has_begun and not is_waiting)


def is_computing(position: m.Position | None) -> bool:
    """Whether it is in a long native call, after which it will notice an interrupt."""
    if position is None or not position.detailed:
        return False
    may_wait = position.blocked or position.awaited or position.outstanding or position.queued
    return not (may_wait or position.is_asleep)


def are_stuck(pending: Sequence[RankRecord], living: Sequence[RankRecord], alone: bool) -> bool:
    """Whether none of the pending ranks can go on. In step, a long transfer looks much the same."""
    if not all(record.position and record.position.blocked for record in pending):
        return False
    if alone or not any(record.position and record.position.waits for record in pending):
        return True
    return _is_deadlock(living)


def are_stuck_on_devices(pending: Sequence[RankRecord], living: Sequence[RankRecord]) -> bool:
    """Whether they wait for work that can never end. Such a wait cannot be broken off."""
    return all(r.position and r.position.synchronizing for r in pending) and _is_deadlock(living)


def _is_deadlock(living: Sequence[RankRecord]) -> bool:
    positions = {r.rank: r.position for r in living if r.position and r.position.blocked}
    return len(positions) == len(living) and bool(stuck_operations(positions))


def stopped_in_step(records: Sequence[RankRecord]) -> bool:
    """After Ctrl-C: whether the ranks may communicate as they tear down."""
    if any(r.exited or r.tally is None or not (r.finished or r.is_unwinding) for r in records):
        return False
    if any(record.is_busy for record in records) and not any(r.is_interrupted for r in records):
        # All were tearing down already, and none was interrupted.
        return True
    tallies = {record.rank: record.tally for record in records if record.tally}
    return all(tally.comparable for tally in tallies.values()) and not unpaired_lanes(tallies)
