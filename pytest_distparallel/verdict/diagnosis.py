"""Tells what went wrong in a test: the cause first, then the other ranks. Pure."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence

from pytest_distparallel.verdict import pairing
from pytest_distparallel.verdict.activities import (
    Activity,
    Narrator,
    activity_of,
    describe,
    fold,
    frames_of,
    operation_by_id,
)
from pytest_distparallel.verdict.longrepr import LongRepr, Results
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.wording import describe_exit, name_ranks
from pytest_distparallel.wire.calls import Operation
from pytest_distparallel.wire.frames import Frame, users_line
from pytest_distparallel.wire.messages import Exited


def explain(
    records: Sequence[RankRecord],
    ending: Ending,
    causes: Results,
    deaths: Mapping[int, Exited],
    narrator: Narrator,
) -> LongRepr:
    longrepr = LongRepr()
    longrepr.tell_failures(causes)
    if ending.kind == "parameters":
        _tell_parameters(longrepr, records, narrator)
        return longrepr
    mismatch = pairing.first_mismatch({record.rank: _operations_of(record) for record in records})
    if mismatch and ending.kind != "deadlock":
        _tell_mismatch(longrepr, mismatch, deaths, narrator)
    tell_deaths(longrepr, deaths, narrator)
    at_fault = {rank for rank, _ in causes} | deaths.keys()
    others = [record for record in records if record.rank not in at_fault]
    rows = {record.rank: _row(record, ending) for record in others}
    site = next((row.site for row in rows.values() if row.site), None)
    table = narrator.table(rows)
    if ending.kind == "deadlock":
        longrepr.headline("deadlock: no rank can proceed", site)
        longrepr.tell(f"deadlock: no rank can proceed\n{table}")
        _tell_blocked_hosts(longrepr, others, rows, narrator)
        if _holds_up_a_transfer(records, ending):
            longrepr.tell(
                "A group's calls run in order here, so a transfer holds up those behind it: "
                "put the sends and receives in one batch_isend_irecv."
            )
        if any(row.doing.startswith("skipped") for row in rows.values()):
            longrepr.tell("The ranks disagreed on whether to skip: skip on all of them or on none.")
        if mismatch and any(ending.stuck.get(rank) != call for rank, call in mismatch.items()):
            _tell_mismatch(longrepr, mismatch, deaths, narrator)
        elif mismatch:
            longrepr.tell(
                "These calls are paired with one another, and the ranks disagree on them."
            )
    elif ending.kind == "deadline":
        title = f"timeout: the test did not finish within {ending.seconds:g} s"
        longrepr.headline(title, site)
        longrepr.tell(f"{title}\n{table}")
        longrepr.tell(narrator.stacks(record for record in records if record.is_busy))
    elif ending.kind == "unpaired" and not mismatch:
        _tell_leftovers(longrepr, records, rows, narrator)
    elif ending.kind != "unpaired":
        for record in records:
            if record.rank in at_fault and record.is_busy:
                site = users_line(frames_of(record))
                rows[record.rank] = Activity("did not get through teardown", site)
        longrepr.tell(narrator.table(rows))
    return longrepr


def _tell_blocked_hosts(
    longrepr: LongRepr,
    records: Sequence[RankRecord],
    rows: Mapping[int, Activity],
    narrator: Narrator,
) -> None:
    sites = {
        record.rank: users_line(frames_of(record))
        for record in records
        if record.position and record.position.synchronizing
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
        for later in _operations_of(record)
    )


def _operations_of(record: RankRecord) -> Sequence[Operation]:
    source = record.exited or record.position
    return source.operations if source else ()


def _row(record: RankRecord, ending: Ending) -> Activity:
    if not record.failures:
        return activity_of(record, ending.stuck.get(record.rank))
    broken = operation_by_id(record.position, record.position.broken if record.position else None)
    if broken is None:
        return Activity("lost the connection to a peer")
    return Activity(f"lost a peer in {describe(broken)}", broken.site)


def tell_deaths(longrepr: LongRepr, deaths: Mapping[int, Exited], narrator: Narrator) -> None:
    accounts: dict[int, tuple[str, str, Frame | None]] = {}
    for rank, death in deaths.items():
        how = "its host was lost" if death.status is None else describe_exit(death.status)
        stack, site = narrator.stack(death.frames), users_line(death.frames)
        if not stack and death.operations:
            last = death.operations[-1]
            site, place = last.site, f"   {narrator.place(last.site)}" if last.site else ""
            stack = f"  no stack was left; its last call was {describe(last)}{place}"
        accounts[rank] = how, stack, site
    for (how, stack, site), ranks in fold(accounts).items():
        longrepr.headline(f"{name_ranks(ranks)} died: {how}", site)
        longrepr.tell(f"{name_ranks(ranks)} died: {how}\n{stack}".rstrip())


def _tell_mismatch(
    longrepr: LongRepr,
    calls: Mapping[int, Operation],
    deaths: Mapping[int, Exited],
    narrator: Narrator,
) -> None:
    first = calls[min(calls)]
    subject = f"collective #{first.number} of {first.group}" if first.peer is None else "a transfer"
    title = f"ranks disagree on {subject}"
    rows = {rank: Activity(f"called {describe(call)}", call.site) for rank, call in calls.items()}
    longrepr.headline(title, first.site)
    longrepr.tell(f"{title}\n{narrator.table(rows)}")
    if any(death.status == -signal.SIGABRT for death in deaths.values()):
        longrepr.tell("A backend such as gloo aborts the process that gets data of the wrong size.")


def _tell_leftovers(
    longrepr: LongRepr, records: Sequence[RankRecord], rows: dict[int, Activity], narrator: Narrator
) -> None:
    left = pairing.leftovers({r.rank: r.position for r in records if r.position})
    rows |= {
        rank: Activity(f"issued an unmatched {describe(op)}", op.site) for rank, op in left.items()
    }
    title = "unfinished communication: the ranks' calls do not pair up"
    longrepr.headline(title, next((operation.site for operation in left.values()), None))
    longrepr.tell(f"{title}\n{narrator.table(rows)}")


def _tell_parameters(longrepr: LongRepr, records: Sequence[RankRecord], narrator: Narrator) -> None:
    title = "the ranks hold this test's parameters in different orders"
    rows = {r.rank: Activity(f"got {r.parameters.shown}") for r in records if r.parameters}
    longrepr.headline(title)
    longrepr.tell(f"{title}: parametrize over a list, not a set\n{narrator.table(rows)}")
