"""--dist-vary's schedule at work: when a rank that is held may go on.

A rank can free its peers only by a call, so all but the first in the schedule's order stop after
each one. One goes on once every other is held, has ended the test, has failed, or waits for a call
that cannot complete. The ranks thus take turns, in the same order on every machine.
A rank that sleeps, polls or computes may need a held one unseen, so only there is time counted.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.verdict.deadlock import Simulation
from pytest_distparallel.verdict.pairing import calls_made
from pytest_distparallel.verdict.records import RankRecord, message_of

# A hold ends once another rank has slept or computed for so many seconds, whatever the load.
SLEEP_PATIENCE, WORK_PATIENCE = 0.5, 1.0
# And after so long in any case, since a rank may not answer.
LONGEST_HOLD = 3.0
# Of all the holds in one run of a test.
BUDGET = 30.0
_MOST_FILES = 16
# A store's timeout and a simulated device's have no type of their own.
_TIMED_OUT = re.compile(r"tim(e|ed|ing) ?out", re.IGNORECASE)
_NOWHERE = m.Position(0, "", blocked=False)

# Each with the rank that made it.
Uses = Sequence[tuple[int, m.FileUse]]


@dataclass(frozen=True)
class Hold:
    at: m.Held
    # When it began, or another rank last went on.
    since: float
    # For how long each other rank has slept, and computed, meanwhile.
    spent: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    # Once it has ended: the call that each other rank waited for, or None if that had finished.
    until: Mapping[int, Operation | None] = field(default_factory=dict)
    # And what others had done to files, that no call of this rank's so far can wait for.
    uses: Uses = ()


@dataclass(frozen=True)
class Holds:
    """Those of one run of a test. Its times are on the run's clock."""

    run: int
    schedule: m.Schedule
    now: float = 0
    held: Mapping[int, Hold] = field(default_factory=dict)
    # Each rank's last hold that has ended.
    released: Mapping[int, Hold] = field(default_factory=dict)
    # Where each rank last stood still. It stays there until its wait can end.
    positions: Mapping[int, m.Position] = field(default_factory=dict)
    # The ranks that owe an answer to `Watch`.
    watched: frozenset[int] = frozenset()
    # For how long some rank has been held.
    seconds: float = 0
    is_over: bool = False
    shortest_timeout: float = float("inf")
    # By rank, what the others have done to files since it last went on.
    uses: Mapping[int, Uses] = field(default_factory=dict)
    # The last use of a file by two ranks that nothing ordered, each with its rank.
    file_race: tuple[tuple[int, m.FileUse], tuple[int, m.FileUse]] | None = None
    # The rank that failed first, and all of this as it was before any other went on.
    failed: frozenset[int] = frozenset()
    at_failure: Holds | None = None


Orders = list[tuple[int, Message]]


def step(
    holds: Holds, events: Iterable[m.FromRank], records: Sequence[RankRecord], now: float
) -> tuple[Holds, Orders]:
    """`records` have heard the events, and leave out the ranks that have died as they may."""
    holds = replace(holds, now=now, seconds=holds.seconds + (now - holds.now) * bool(holds.held))
    for event in events:
        if event.run == holds.run or isinstance(event.message, m.Watched):
            holds = _hear(holds, event.rank, event.message)
        if event.run == holds.run and _is_failure(event.message) and not holds.failed:
            holds = replace(holds, failed=frozenset([event.rank]))
    if holds.is_over:
        return holds, []
    living = {record.rank for record in records if not record.exited}
    is_debugged = any(record.needs_input or record.paused_threads for record in records)
    if is_debugged or holds.seconds > BUDGET or holds.held.keys() - living:
        return lift(holds, living)
    if not holds.held:
        return holds, []
    return _decide(holds, [record for record in records if not record.exited])


def lift(holds: Holds, ranks: Iterable[int]) -> tuple[Holds, Orders]:
    """End the schedule, so that no rank is held again in this run."""
    if holds.is_over:
        return holds, []
    orders: Orders = [(rank, m.Resume(holds.run, is_last=True)) for rank in ranks]
    return replace(holds, held={}, released={**holds.released, **holds.held}, is_over=True), orders


def as_it_failed(holds: Holds, records: Sequence[RankRecord]) -> Holds:
    """A death that the test allows ends the schedule too, but is no failure."""
    if any(record.rank in holds.failed for record in records):
        return holds.at_failure or holds
    return replace(holds, failed=frozenset())


def may_have_caused_a_timeout(holds: Holds, records: Sequence[RankRecord]) -> bool:
    """A hold uses up the timeouts of other ranks, which a correct test may have made short."""
    then = as_it_failed(holds, records)
    if holds.file_race or not (then.held or then.released):
        return False
    # In a deadlock none has failed.
    first = [record for record in records if record.rank in holds.failed] or records
    failures = [failure for record in first for failure in record.failures[:1]]
    if any("TimeoutError" in failure.raised for failure in failures):
        return True
    # The test may have caught the error, and failed of what it did next.
    tallies = [failure.tally for failure in failures] or [record.tally for record in first]
    has_run_out = any(tally and not tally.comparable for tally in tallies)
    has_run_out |= any(_TIMED_OUT.search(message_of(failure)) for failure in failures)
    # NCCL's watchdog ends the process.
    has_run_out |= any(record.exited for record in first)
    return has_run_out and then.shortest_timeout <= then.now


def _is_failure(message: Message) -> bool:
    if isinstance(message, m.PhaseResult):
        return message.outcome in ("failed", "xfailed")
    return isinstance(message, m.Raised | m.Exited)


def _hear(holds: Holds, rank: int, message: Message) -> Holds:
    match message:
        case m.Held() if not holds.is_over:
            return replace(
                holds,
                held={**holds.held, rank: Hold(message, holds.now)},
                positions={**holds.positions, rank: message.position},
            )
        case m.Watched() if message.run == holds.run:
            held = {r: _spend(hold, rank, message) for r, hold in holds.held.items()}
            holds = replace(holds, held=held, watched=holds.watched - {rank})
            known = holds.positions.get(rank, _NOWHERE)
            # It comes from another thread than the news of a hold, and may be the older.
            if message.position and rank not in held and message.position.clock >= known.clock:
                return replace(holds, positions={**holds.positions, rank: message.position})
        case m.ShortestTimeout(seconds):
            return replace(holds, shortest_timeout=min(seconds, holds.shortest_timeout))
        case m.FileUse():
            return _note_use(holds, rank, message)
    return holds


def _spend(hold: Hold, rank: int, answer: m.Watched) -> Hold:
    slept, worked = hold.spent.get(rank, (0, 0))
    return replace(hold, spent={**hold.spent, rank: (slept + answer.slept, worked + answer.worked)})


def _decide(holds: Holds, records: Sequence[RankRecord]) -> tuple[Holds, Orders]:
    positions = {
        r.rank: replace(_NOWHERE, tally=r.finished.tally, keys=())
        if r.finished
        else holds.positions.get(r.rank, replace(_NOWHERE, keys=()))
        for r in records
    }
    simulation = Simulation(positions)
    failed = holds.failed | {r.rank for r in records if r.is_reporting or r.failures}
    ended = {r.rank for r in records if r.finished or r.rank in failed} - holds.held.keys()
    stuck = {
        rank: calls
        for rank in positions.keys() - ended - holds.held.keys()
        if (calls := _stuck_in(simulation, rank, positions[rank]))
    }
    running = positions.keys() - ended - holds.held.keys() - stuck.keys()

    def complete(rank: int) -> list[int]:
        return [each for each in simulation.by_id[rank] if simulation.can_complete(rank, each)]

    if running:
        going = {rank for rank, hold in holds.held.items() if _is_overdue(hold, holds.now)}
    elif holds.schedule.kind == "together":
        going = set(holds.held)
    else:
        # One that has made the call already must not wake with those that wait for it.
        needed = {
            r for k, calls in stuck.items() for c in calls for r in simulation.missing_from(k, c)
        }
        going = {min(needed & holds.held.keys() or holds.held, key=holds.schedule.order.index)}
    if going and holds.failed and holds.at_failure is None:
        holds = replace(holds, at_failure=holds)
    until = dict.fromkeys(ended - failed) | {rank: calls[0] for rank, calls in stuck.items()}
    released, is_last = dict(holds.released), bool(holds.failed)
    orders: Orders = []
    # With any other rank at work, a change in a file could be that one's.
    is_alone = len(going) == 1 and not running
    for rank in sorted(going):
        hold = holds.held[rank]
        uses = [each for each in holds.uses.get(rank, ()) if _cannot_wait_for(hold.at, *each)]
        files = [use.path for _, use in uses if use.verb == "read" and is_alone]
        released[rank] = replace(hold, until=until, uses=uses)
        orders.append((rank, m.Resume(holds.run, complete(rank), files, bool(running), is_last)))
    asked = (running | going) - holds.watched if holds.held.keys() - going else set()
    orders += [(rank, m.Watch(holds.run, complete(rank))) for rank in sorted(asked)]
    holds = replace(
        holds,
        held={
            rank: replace(hold, since=holds.now) if going else hold
            for rank, hold in holds.held.items()
            if rank not in going
        },
        released=released,
        uses={rank: uses for rank, uses in holds.uses.items() if rank not in going},
        watched=holds.watched | asked,
    )
    return holds, orders


def _stuck_in(simulation: Simulation, rank: int, position: m.Position) -> list[Operation]:
    """The first and the last of the calls that it waits for in vain."""
    awaited = (each for calls in position.waits for each in calls)
    never = [each for each in awaited if not simulation.can_complete(rank, each)]
    return [simulation.by_id[rank][each] for each in never[:1] + never[-1:]]


def _is_overdue(hold: Hold, now: float) -> bool:
    return now - hold.since >= LONGEST_HOLD or any(
        slept >= SLEEP_PATIENCE or worked >= WORK_PATIENCE for slept, worked in hold.spent.values()
    )


def _note_use(holds: Holds, rank: int, use: m.FileUse) -> Holds:
    last = holds.released.get(rank)
    if last and last.at.stretch == use.stretch:
        for other, earlier in last.uses:
            # Once a rank has failed, a race of its own is not given up for another's.
            is_known = holds.failed.intersection(r for r, _ in holds.file_race or ())
            if _conflict(earlier, use) and (holds.failed & {other, rank} or not is_known):
                holds = replace(holds, file_race=((other, earlier), (rank, use)))
    # For ranks that are not held too, since the news of a hold can come after its effects.
    others = (other for other in holds.schedule.order if other != rank)
    more = {r: (*holds.uses.get(r, ()), (rank, use))[-_MOST_FILES:] for r in others}
    return replace(holds, uses={**holds.uses, **more})


def _cannot_wait_for(held: m.Held, rank: int, use: m.FileUse) -> bool:
    """Whether the user of the file had by then joined each call that the held rank may wait for."""
    if held.after and held.after.number and rank not in held.after.members:
        return False
    return all(
        calls_made({rank: use.tally}, rank, lane) >= number
        for lane, (members, number, _) in held.position.tally.lanes.items()
        if rank in members
    )


def _conflict(first: m.FileUse, second: m.FileUse) -> bool:
    # Ranks may each make a folder if it is missing, or all add to one log.
    if first.verb in ("made", second.verb):
        return False
    one, other = f"{first.path}/", f"{second.path}/"
    return one.startswith(other) or other.startswith(one)
