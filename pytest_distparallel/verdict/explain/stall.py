"""Tells of ranks that stand still: where they are, and what keeps a deadlock from being proved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.messages import OtherThread, Position
from pytest_distparallel.protocol.stacks import users_line, without_harness
from pytest_distparallel.verdict import pairing
from pytest_distparallel.verdict.explain import last_calls
from pytest_distparallel.verdict.explain.narrator import (
    Narrator,
    activity_of,
    awaited_by,
    frames_of,
    operation_by_id,
)
from pytest_distparallel.verdict.findings import Activity, describe
from pytest_distparallel.verdict.records import RankRecord

_MOST_THREADS = 3
# Of one core. More than a child takes to poll, and less than a compiler gets on a crowded machine.
_LEAST_CHILD_LOAD = 0.03


def has_busy_child(position: Position) -> bool:
    return position.child_load >= _LEAST_CHILD_LOAD


def looks_stuck(records: Sequence[RankRecord]) -> bool:
    """Not for ranks that all compute, with none of them needed by another."""
    positions = {r.rank: r.position for r in records if r.position and r.position.detailed}
    tallies = {rank: position.tally for rank, position in positions.items()}
    busy = [positions.get(record.rank) for record in records if record.is_busy]
    return all(position is None or position.is_asleep for position in busy) or any(
        position.awaited or position.waits or pairing.has_unanswered_call(position, tallies)
        for position in positions.values()
    )


def notice(records: Sequence[RankRecord], deadline: float, narrator: Narrator) -> str:
    rows = {r.rank: activity_of(r, None) for r in records if not r.exited}
    return "\n".join(
        [
            f"stands still, and has until its deadline of {deadline:g} s",
            narrator.table(rows),
            obstacles(records, narrator),
        ]
    )


def obstacles(records: Sequence[RankRecord], narrator: Narrator) -> str:
    living = [record for record in records if not record.exited]
    found = {record.rank: steps for record in living if (steps := tuple(_obstacles_on(record)))}
    if not found:
        return f"No deadlock can be proved, as {_obstacle_among(living)}."
    text = f"No deadlock can be proved, as:\n{narrator.steps(found)}"
    if any(thread.can_act for r in living if r.position for thread in r.position.threads):
        text += "\nIf a thread never ends a wait, name it with --dist-idle-thread."
    return text


def _obstacles_on(record: RankRecord) -> Iterator[Activity]:
    position, site = record.position, users_line(frames_of(record))
    if position is None or not position.detailed:
        if record.is_busy:
            yield Activity("does not answer", site)
        return
    able = [thread for thread in position.threads if thread.can_act]
    if position.hindrance:
        yield Activity(position.hindrance, site)
    elif record.is_busy and not (position.blocked or position.awaited or position.waits):
        unseen = "is asleep, or in a wait that the plugin cannot see"
        if has_busy_child(position):
            yield Activity("has a child process that is computing", site)
        else:
            yield Activity(unseen if position.is_asleep else "is computing or polling", site)
    for thread in able[:_MOST_THREADS]:
        frames = without_harness(thread.frames)
        place = users_line(frames) or (frames[-1] if frames else None)
        yield Activity(f'has a thread that could still act, "{thread.name}"', place)


def _obstacle_among(records: Sequence[RankRecord]) -> str:
    """For ranks that are all blocked."""
    positions = {record.rank: record.position for record in records if record.position}
    if not pairing.is_comparable({rank: position.tally for rank, position in positions.items()}):
        return "a wait has raised on some ranks only, or the test has renumbered its ranks"
    awaited = [awaited_by(record) for record in records]
    if any(call and call.lane == lanes.STORE for call in awaited):
        if any(position.keys is None for position in positions.values()):
            return "a rank has a child process or very many keys, and the key may yet be set"
        return "a rank has set a key of that name, perhaps in another store"
    return "the calls pair up, and may only be slow"


def story(
    records: Sequence[RankRecord], awaited: Sequence[Operation], narrator: Narrator
) -> list[str]:
    """The calls that led to those awaited, and the other threads that communicate."""
    waiting = [record.rank for record in records if record.is_busy]
    recent = {record.rank: record.recent_calls for record in records}
    threads = {
        record.rank: steps
        for record in records
        if record.position and (steps := tuple(_threads_of(record.position))[:_MOST_THREADS])
    }
    return [
        last_calls.last_calls(recent, awaited, narrator, waiting),
        f"other threads that communicate:\n{narrator.steps(threads)}" if threads else "",
    ]


def _threads_of(position: Position) -> Iterator[Activity]:
    living = {thread.name: thread for thread in position.threads}
    last = {call.thread: call for call in position.operations if call.thread}
    for name in {**last, **{name: None for name, thread in living.items() if thread.awaited}}:
        yield _thread(name, living.get(name), last.get(name), position)


def _thread(
    name: str, thread: OtherThread | None, last: Operation | None, position: Position
) -> Activity:
    awaited = operation_by_id(position, max(thread.awaited, default=None)) if thread else None
    call = awaited or last
    doing = (
        f"{'waiting in' if awaited else 'after'} {describe(call, with_thread=False)}"
        if call
        else "waiting"
    )
    site = users_line(thread.frames) if thread and awaited else None
    return Activity(f'has "{name}" {doing}', site or (call.site if call else None))
