"""`world(may_die=...)`: which ranks have died as they may, and what is left to judge."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.messages import Position
from pytest_distparallel.verdict.blame import made_before_dying
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.wording import describe_exit, fold, name_ranks


def allowed_deaths(records: Sequence[RankRecord], may_die: Collection[int]) -> list[RankRecord]:
    """Not a rank that failed first or was lost with its host, and never the last one."""
    dead = [
        record
        for record in records
        if record.rank in may_die and record.exited and record.exited.status is not None
        if not any(result.outcome in ("failed", "xfailed") for result in record.results)
    ]
    return dead if len(dead) < len(records) else dead[:-1]


def tell(allowed_deaths: Sequence[RankRecord], survivors: Sequence[RankRecord]) -> str:
    deaths = fold({r.rank: describe_exit(r.exited.status) for r in allowed_deaths if r.exited})
    text = "; ".join(f"{name_ranks(ranks)} died: {how}" for how, ranks in deaths.items())
    is_nobody_left = all(record.exited for record in survivors)
    return f"As may_die allows, {text}." + " But a rank must survive." * is_nobody_left


def among_survivors(
    records: Sequence[RankRecord], allowed_deaths: Sequence[RankRecord]
) -> Sequence[RankRecord]:
    """Without the groups that a death has left in disorder, so that the others can be judged."""
    if not allowed_deaths:
        return records
    gone = {record.rank for record in allowed_deaths}
    lost = _lost_lanes({r.rank: r.tally for r in records if r.tally}, gone)

    def tally(whole: Tally) -> Tally:
        kept = {
            lane: ([member for member in members if member not in gone], calls, checksum)
            for lane, (members, calls, checksum) in whole.lanes.items()
            if lane not in lost
        }
        broken = [place for place in whole.broken or () if place[0] not in lost]
        is_sound = whole.comparable or bool(whole.broken and not broken)
        return Tally(kept, is_sound, whole.step, broken or None)

    def is_whole(call: Operation) -> bool:
        return call.lane not in lost and gone.isdisjoint(call.members)

    def position(whole: Position) -> Position:
        awaited = {whole.awaited, *(issued for wait in whole.waits for issued in wait)}
        # A device's wait names all that was queued, and so the calls from before the death too.
        shown = [
            call
            for call in whole.operations
            if is_whole(call)
            or (call.issued in awaited and not (whole.synchronizing and is_past(call)))
        ]
        return replace(whole, tally=tally(whole.tally), operations=shown)

    def is_past(call: Operation) -> bool:
        return all(made_before_dying(call, r) for r in allowed_deaths if r.rank in call.members)

    def survivor(record: RankRecord) -> RankRecord:
        done = record.finished
        return replace(
            record,
            finished=done and replace(done, tally=tally(done.tally)),
            position=record.position and position(record.position),
        )

    return [survivor(record) for record in records]


def _lost_lanes(tallies: dict[int, Tally], gone: set[int]) -> set[str]:
    """Those with a dead member, unless the others all got equally far with no error."""
    every = {lane: entry[0] for tally in tallies.values() for lane, entry in tally.lanes.items()}
    broken = {place[0] for tally in tallies.values() for place in tally.broken or ()}
    with_a_death = {lanes.group_of(lane) for lane, members in every.items() if gone & {*members}}

    def is_lost(lane: str, members: Sequence[int]) -> bool:
        if gone.isdisjoint(members):
            # A dead peer can fail the whole group, and a receive from any source has no members.
            is_hit = lane in broken or lanes.ANY_SOURCE in members
            return is_hit and lanes.group_of(lane) in with_a_death
        counts = {tallies[r].lanes.get(lane, ((), 0, 0))[1] for r in members if r in tallies}
        return lane in broken or lanes.is_transfer(lane) or len(counts) > 1

    return {lane for lane, members in every.items() if is_lost(lane, members)}
