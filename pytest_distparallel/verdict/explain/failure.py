"""Tells what went wrong in a test: the cause first, then the other ranks."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence

from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.stacks import Frame, users_line
from pytest_distparallel.verdict import pairing
from pytest_distparallel.verdict.blame import Blame
from pytest_distparallel.verdict.explain import stall
from pytest_distparallel.verdict.explain.breaches import _last_calls, tell_breaches
from pytest_distparallel.verdict.explain.deadlock import tell_deadlock
from pytest_distparallel.verdict.explain.longrepr import LongRepr
from pytest_distparallel.verdict.explain.narrator import (
    Narrator,
    activity_of,
    awaited_by,
    frames_of,
)
from pytest_distparallel.verdict.findings import Activity, Breach, describe
from pytest_distparallel.verdict.records import Ending, RankRecord, Results, message_of
from pytest_distparallel.verdict.rules.agreement import mismatch_of
from pytest_distparallel.wording import TIMEOUT, describe_exit, fold, name_ranks


def explain(
    records: Sequence[RankRecord], ending: Ending, blame: Blame, causes: Results, narrator: Narrator
) -> LongRepr:
    """`causes` are the failures whose tracebacks are to be shown."""
    longrepr, deaths = LongRepr(), blame.deaths
    is_deadlock = ending.kind == "deadlock" and bool(blame.hung)
    breaches = _with_any_mismatch(ending, records)
    if not is_deadlock:
        # Wrong numbers, an error or a crash may well have come of it.
        tell_breaches(longrepr, breaches, records, narrator)
    after = [cause for cause in causes if blame.may_follow(cause[1])]
    longrepr.tell_failures([cause for cause in causes if cause not in after])
    if ending.kind == "parameters":
        _tell_parameters(longrepr, records, narrator)
        return longrepr
    if any(breach.rule == "call-mismatch" for breach in breaches) and any(
        death.status == -signal.SIGABRT for death in deaths.values()
    ):
        longrepr.tell("A backend such as gloo aborts the process that gets data of the wrong size.")
    tell_deaths(longrepr, records, narrator)
    longrepr.tell_failures(after)
    at_fault = {rank for rank, _ in causes} | deaths.keys()
    rows = {r.rank: _activity(r, ending, blame) for r in records if r.rank not in at_fault}
    site = next((row.site for row in rows.values() if row.site), None)
    for record in records:
        if record.rank in at_fault and record.is_busy:
            place = users_line(frames_of(record))
            rows[record.rank] = Activity("did not get through teardown", place)
    if is_deadlock:
        tell_deadlock(longrepr, records, rows, ending, breaches, narrator)
    elif ending.kind == "deadline":
        title = f"{TIMEOUT} within {ending.seconds:g} s"
        longrepr.headline(title, site)
        longrepr.tell(f"{title}\n{narrator.table(rows)}")
        if awaited := [call for r in records if r.is_busy and (call := awaited_by(r))]:
            longrepr.tell(stall.obstacles(records, narrator))
        for text in stall.story(records, awaited, narrator):
            longrepr.tell(text)
        longrepr.tell(narrator.stacks(record for record in records if record.is_busy))
    elif ending.unpaired and not any(breach.paired for breach in breaches):
        tell_leftovers(longrepr, records, rows, narrator)
    elif at_fault or not breaches or blame.hung:
        longrepr.headline("not every rank finished the test", site)
        longrepr.tell(narrator.table(rows))
    return longrepr


def _with_any_mismatch(ending: Ending, records: Sequence[RankRecord]) -> list[Breach]:
    """One that the backend objected to breaks no rule, but explains its error."""
    breaches = [breach for breach in ending.breaches if breach.rule != "call-mismatch"]
    calls = next((b.paired for b in ending.breaches if b.rule == "call-mismatch"), None)
    if calls is None and "call-mismatch" not in ending.allow:
        calls = pairing.first_mismatch({record.rank: record.recent_calls for record in records})
    if not calls or any(_is_about(breach, calls) for breach in breaches):
        return breaches
    return [*breaches, mismatch_of(calls)]


def explain_start(records: Sequence[RankRecord], patience: float, narrator: Narrator) -> LongRepr:
    longrepr = LongRepr()
    errors = {record.rank: record.start_failure for record in records if record.start_failure}
    deaths = {r.rank: r.exited for r in records if r.exited and r.rank not in errors}
    own = {rank: error for rank, error in errors.items() if not error.while_meeting}
    texts = {rank: error.details for rank, error in (own if own or deaths else errors).items()}
    for text, ranks in fold(texts).items():
        title = f"{name_ranks(ranks)} could not start"
        marked = [line[1:] for line in text.splitlines() if line.startswith("E   ")]
        longrepr.headline(f"{title}: {(marked or text.strip().splitlines())[-1].strip()}")
        longrepr.tell(f"{title}:\n{text.rstrip()}")
    if deaths:
        longrepr.tell("the ranks could not start")
        tell_deaths(longrepr, [r for r in records if r.rank in deaths], narrator)
    if not errors and not deaths:
        waiting = [record for record in records if not record.ready]
        who = name_ranks(record.rank for record in waiting)
        title = f"timeout: {who} did not start within {patience:.0f} s"
        longrepr.headline(title)
        longrepr.tell(title)
        longrepr.tell(narrator.stacks(waiting))
    return longrepr


def _is_about(breach: Breach, calls: Mapping[int, Operation]) -> bool:
    return any(
        rank in calls and calls[rank].issued == call.issued for rank, call in breach.paired.items()
    )


def _activity(record: RankRecord, ending: Ending, blame: Blame) -> Activity:
    for rank, failure in blame.expected:
        if rank == record.rank and not record.is_busy:
            message, _, _ = (failure.xfail_reason or message_of(failure)).partition("\n")
            return Activity(f"failed as expected ({message})")
    if record.failures and (awaited := record.failures[0].awaited):
        return Activity(f"lost a peer in {describe(awaited[-1])}", awaited[-1].site)
    return activity_of(record, ending.stuck.get(record.rank))


def tell_deaths(longrepr: LongRepr, records: Sequence[RankRecord], narrator: Narrator) -> None:
    accounts: dict[int, tuple[str, str, Frame | None]] = {}
    for record in records:
        if (death := record.exited) is None:
            continue
        how = describe_exit(death.status)
        stack, site = narrator.stack(death.frames), users_line(death.frames)
        if not stack and (calls := record.recent_calls):
            last = calls[-1]
            site, place = last.site, f"   {narrator.place(last.site)}" if last.site else ""
            stack = f"  no stack was left; its last call was {describe(last)}{place}"
        accounts[record.rank] = how, stack, site
    for (how, stack, site), ranks in fold(accounts).items():
        longrepr.headline(f"{name_ranks(ranks)} died: {how}", site)
        longrepr.tell(f"{name_ranks(ranks)} died: {how}\n{stack}".rstrip())


def tell_leftovers(
    longrepr: LongRepr, records: Sequence[RankRecord], rows: dict[int, Activity], narrator: Narrator
) -> None:
    calls = {record.rank: record.history.operations for record in records}
    left = pairing.leftovers(calls, {record.rank: record.counts for record in records})
    rows |= {
        rank: Activity(f"issued an unmatched {describe(op)}", op.site) for rank, op in left.items()
    }
    title = "unfinished communication: the ranks' calls do not pair up"
    site = next((operation.site for operation in left.values()), None)
    longrepr.headline(f"{title} [unmatched-call]", site)
    advice = (
        "It would pair with a later call: make it on every member, or on none. [unmatched-call]"
    )
    longrepr.tell(f"{title}\n{narrator.table(rows)}\n{advice}")
    if left:
        longrepr.tell(_last_calls(records, left, narrator))


def _tell_parameters(longrepr: LongRepr, records: Sequence[RankRecord], narrator: Narrator) -> None:
    title = "the ranks hold this test's parameters in different orders"
    rows = {r.rank: Activity(f"got {r.parameters.shown}") for r in records if r.parameters}
    longrepr.headline(title)
    longrepr.tell(f"{title}: parametrize over a list, not a set\n{narrator.table(rows)}")
