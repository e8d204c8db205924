"""The report of a deadlock: first the ranks that cause it, then those that wait behind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.stacks import users_line
from pytest_distparallel.verdict import deadlock
from pytest_distparallel.verdict.explain import stall
from pytest_distparallel.verdict.explain.breaches import MOST_BREACHES, tell_breaches
from pytest_distparallel.verdict.explain.culprits import Waits, cycles, lone_calls, suspicion_of
from pytest_distparallel.verdict.explain.longrepr import LongRepr
from pytest_distparallel.verdict.explain.narrator import Narrator, frames_of
from pytest_distparallel.verdict.findings import Activity, Breach
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.wording import DEADLOCK, fold, name_ranks

# Further cycles are shown while they fit in so many rows.
_MOST_ROWS = 4
_MOST_COORDINATES = 4


@dataclass(frozen=True)
class _Culprits:
    # The likeliest first.
    ranks: Sequence[int]
    # A table of all ranks, and what singles those out.
    text: str


def tell_deadlock(
    longrepr: LongRepr,
    records: Sequence[RankRecord],
    rows: Mapping[int, Activity],
    ending: Ending,
    breaches: Sequence[Breach],
    narrator: Narrator,
) -> None:
    culprits, stuck = _culprits_of(records, rows, ending.stuck, narrator), ending.stuck
    # Calls in a wrong order are the deadlock itself. Any other breach is likely to be its cause.
    itself = "ungrouped-sends", "group-order", "call-mismatch"
    cause = next((f"; {b.headline}" for b in breaches if b.rule not in itself), "")
    site = next((rows[rank].site for rank in culprits.ranks if rows[rank].site), None)
    longrepr.headline(DEADLOCK + cause, site)
    longrepr.tell(f"{DEADLOCK}\n{culprits.text}")
    at_fault = [record for rank in culprits.ranks for record in records if record.rank == rank]
    _tell_blocked_hosts(longrepr, at_fault, rows, narrator)
    if _holds_up_a_transfer(records, ending):
        breaches = [breach for breach in breaches if breach.rule != "ungrouped-sends"]
        longrepr.tell(
            "A group's calls run in order here, so a transfer holds up those behind it: "
            "put the sends and receives in one batch_isend_irecv."
        )
    if any(row.doing.startswith("skipped") for row in rows.values()):
        longrepr.tell("The ranks disagreed on whether to skip: skip on all of them or on none.")
    for breach in breaches[: None if narrator.is_verbose else MOST_BREACHES]:
        is_shown = all(r in culprits.ranks and stuck.get(r) == c for r, c in breach.paired.items())
        if breach.rule == "call-mismatch" and is_shown:
            paired = "These calls are paired with one another, and the ranks disagree on them."
            longrepr.tell(f"{paired} [{breach.rule}]")
        else:
            tell_breaches(longrepr, [breach], (), narrator)
    for text in stall.story(records, [stuck[r] for r in culprits.ranks if r in stuck], narrator):
        longrepr.tell(text)
    shown = records if narrator.is_verbose or narrator.is_full else at_fault
    longrepr.tell(narrator.stacks((r for r in shown if r.is_busy), with_torch=False))


def _tell_blocked_hosts(
    longrepr: LongRepr,
    records: Sequence[RankRecord],
    rows: Mapping[int, Activity],
    narrator: Narrator,
) -> None:
    sites = {
        record.rank: users_line(frames_of(record))
        for record in records
        if record.rank in rows and record.position and record.position.synchronizing
    }
    later = {
        r: Activity("blocked at", site)
        for r, site in sites.items()
        if site and site != rows[r].site
    }
    if later:
        longrepr.tell(
            f"The call only queued its work, and the host went on:\n{narrator.table(later)}"
        )


def _holds_up_a_transfer(records: Sequence[RankRecord], ending: Ending) -> bool:
    """Whether a stuck send has a receive queued behind it, or a stuck receive a send."""
    return any(
        {stuck.name, later.name} == {"send", "recv"}
        and later.queue == stuck.queue
        and later.batch > stuck.batch
        for record in records
        if (stuck := ending.stuck.get(record.rank)) and stuck.queue
        for later in record.recent_calls
    )


def _culprits_of(
    records: Sequence[RankRecord],
    rows: Mapping[int, Activity],
    stuck: Mapping[int, Operation],
    narrator: Narrator,
) -> _Culprits:
    """`rows` says what each rank is doing, unless that has been told as a failure."""
    positions = {r.rank: r.position for r in records if r.position and not r.exited}
    waits = deadlock.who_waits_for_whom(positions, stuck)
    recent = {record.rank: record.recent_calls for record in records}
    suspicion = suspicion_of(recent, stuck)
    alike = fold(rows)
    first: dict[Activity, list[int]] = {}
    others: set[int] = set()
    for cycle in cycles(waits, suspicion):
        added = _rows_of(cycle, rows, alike, waits, suspicion)
        if first and len(first | added) > _MOST_ROWS and not narrator.is_verbose:
            others.update(rank for ranks in added.values() for rank in ranks)
        else:
            first |= {row: sorted({*ranks, *first.get(row, ())}) for row, ranks in added.items()}
    culprits = [r for ranks in first.values() for r in sorted(ranks, key=lambda r: -suspicion[r])]
    rest = {rank: row for rank, row in rows.items() if rank not in culprits}
    if narrator.is_verbose:
        after = [(ranks, _behind(row, ranks[0] in stuck)) for row, ranks in fold(rest).items()]
    else:
        after = _in_short(rest, stuck.keys() & others, stuck.keys() - others)
    parts = [
        narrator.align([(ranks, (row,)) for row, ranks in first.items()]),
        narrator.align([(ranks, (row,)) for ranks, row in after]),
        _coordinates(first, records),
        _lone_call(culprits, recent, narrator),
    ]
    return _Culprits(culprits, "\n".join(filter(None, parts)))


def _rows_of(
    cycle: set[int],
    rows: Mapping[int, Activity],
    alike: Mapping[Activity, list[int]],
    waits: Waits,
    suspicion: Mapping[int, float],
) -> dict[Activity, list[int]]:
    """With the others that they wait for, if those are in the same calls or have finished."""
    needed = cycle.union(*(waits.get(rank, ()) for rank in cycle))
    ranks = needed & {r for rank in cycle & waits.keys() & rows.keys() for r in alike[rows[rank]]}
    ranks |= needed & (rows.keys() - waits.keys())
    folded = fold({rank: rows[rank] for rank in sorted(ranks)})

    def likelihood(row: Activity) -> tuple[float, ...]:
        # Two rows that tell of all ranks are read at a glance, and best with the call first.
        if len(folded) == 2 and ranks == rows.keys() and (len(ranks) == 2 or ranks - waits.keys()):
            return (row.site is None,)
        return -max(suspicion[r] for r in folded[row]), row.site is not None, len(folded[row])

    return {row: folded[row] for row in sorted(folded, key=likelihood)}


def _behind(row: Activity, is_waiting: bool) -> Activity:
    return Activity(f"{row.doing}, behind those above", row.site) if is_waiting else row


def _in_short(
    rows: Mapping[int, Activity], in_other_cycles: set[int], behind: set[int]
) -> list[tuple[list[int], Activity]]:
    """A line for each of these, and for the ranks that do not wait."""
    lines = []
    for ranks, summary in (
        (in_other_cycles, "waits in deadlocks of their own, which -v shows"),
        (behind, "waits in other calls, behind those above"),
        (rows.keys() - in_other_cycles - behind, "finished"),
    ):
        if alike := fold({rank: rows[rank] for rank in sorted(rows.keys() & ranks)}):
            row = _behind(next(iter(alike)), ranks is behind)
            lines.append(
                (sorted(rows.keys() & ranks), row if len(alike) == 1 else Activity(summary))
            )
    return lines


def _coordinates(rows: Mapping[Activity, Sequence[int]], records: Sequence[RankRecord]) -> str:
    meshes = {r.rank: r.position.mesh for r in records if r.position and r.position.mesh}
    # One rank of each row comes before a second of any.
    ranks = sorted((row.index(r), place, r) for place, row in enumerate(rows.values()) for r in row)
    shown = [f"rank {rank} is ({meshes[rank]})" for _, _, rank in ranks if rank in meshes]
    return f"In the mesh, {'; '.join(shown[:_MOST_COORDINATES])}." if shown else ""


def _lone_call(
    culprits: Sequence[int], recent: Mapping[int, Sequence[Operation]], narrator: Narrator
) -> str:
    """Of two ranks, or of ranks that each have their own code, it would say nothing."""
    lone = lone_calls(recent)
    if len(recent) < 3 or len(lone) != 1 or not lone.keys() <= set(culprits):
        return ""
    ((rank, call),) = lone.items()
    place = f" at {narrator.place(call.site)}" if call.site else ""
    return f"Only {name_ranks([rank])} has made a call like its {call.name}{place}."
