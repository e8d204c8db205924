"""Tells what went wrong in a test: the cause first, then the other ranks."""

from __future__ import annotations

import signal
import textwrap
from collections.abc import Mapping, Sequence

from pytest_distparallel.verdict import pairing, partings, standstill
from pytest_distparallel.verdict.activities import (
    Activity,
    Narrator,
    activity_of,
    awaited_by,
    describe,
    frames_of,
)
from pytest_distparallel.verdict.blame import Blame
from pytest_distparallel.verdict.longrepr import LongRepr, message_of
from pytest_distparallel.verdict.records import Ending, RankRecord, Results
from pytest_distparallel.verdict.rules.checking import breaches_in
from pytest_distparallel.verdict.rules.evidence import Breach
from pytest_distparallel.verdict.rules.order import BUFFERED, OPPOSITE
from pytest_distparallel.wire.calls import Operation
from pytest_distparallel.wire.frames import Frame, users_line
from pytest_distparallel.wire.messages import Exited
from pytest_distparallel.wording import DEADLOCK, TIMEOUT, describe_exit, fold, name_ranks

_MOST_BREACHES = 3
_WIDTH = 100


def explain(
    records: Sequence[RankRecord], ending: Ending, blame: Blame, causes: Results, narrator: Narrator
) -> LongRepr:
    """`causes` are the failures whose tracebacks are to be shown."""
    longrepr, deaths = LongRepr(), blame.deaths
    is_deadlock = ending.kind == "deadlock" and bool(blame.hung)
    breaches = breaches_in(records)
    mismatch = pairing.first_mismatch({record.rank: record.recent_calls for record in records})
    if not is_deadlock:
        # Wrong numbers, an error or a crash may well have come of it.
        _tell_breaches(longrepr, breaches, records, narrator)
        if mismatch and any(_is_about(breach, mismatch) for breach in breaches):
            mismatch = {}
    # A death also raises in waits that we cannot see, such as a store's, and should be read first.
    after = [cause for cause in causes if deaths and "RuntimeError" in cause[1].raised]
    longrepr.tell_failures([cause for cause in causes if cause not in after])
    if ending.kind == "parameters":
        _tell_parameters(longrepr, records, narrator)
        return longrepr
    if mismatch and not is_deadlock:
        _tell_mismatch(longrepr, mismatch, deaths, narrator)
        longrepr.tell(_last_calls(records, mismatch, narrator))
    tell_deaths(longrepr, deaths, narrator)
    longrepr.tell_failures(after)
    at_fault = {rank for rank, _ in causes} | deaths.keys()
    rows = {r.rank: _activity(r, ending, blame) for r in records if r.rank not in at_fault}
    site = next((row.site for row in rows.values() if row.site), None)
    for record in records:
        if record.rank in at_fault and record.is_busy:
            place = users_line(frames_of(record))
            rows[record.rank] = Activity("did not get through teardown", place)
    if is_deadlock:
        # A cycle is the deadlock itself. Any other breach is likely to be its cause.
        cause = next((b.title for b in breaches if b.title not in (BUFFERED, OPPOSITE)), None)
        mismatch = {} if cause else mismatch
        longrepr.headline(DEADLOCK + (f"; {cause}" if cause else ""), site)
        longrepr.tell(f"{DEADLOCK}\n{narrator.table(rows)}")
        _tell_blocked_hosts(longrepr, records, rows, narrator)
        if _holds_up_a_transfer(records, ending):
            breaches = [breach for breach in breaches if breach.title != BUFFERED]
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
        _tell_breaches(longrepr, breaches, (), narrator)
        for text in standstill.story(records, ending.stuck, narrator):
            longrepr.tell(text)
        longrepr.tell(narrator.stacks((r for r in records if r.is_busy), with_torch=False))
    elif ending.kind == "deadline":
        title = f"{TIMEOUT} within {ending.seconds:g} s"
        longrepr.headline(title, site)
        longrepr.tell(f"{title}\n{narrator.table(rows)}")
        if any(map(awaited_by, records)):
            longrepr.tell(standstill.obstacles(records, narrator))
        for text in standstill.story(records, {}, narrator):
            longrepr.tell(text)
        longrepr.tell(narrator.stacks(record for record in records if record.is_busy))
    elif ending.unpaired and not mismatch and not any(breach.paired for breach in breaches):
        _tell_leftovers(longrepr, records, rows, narrator)
    elif at_fault or not (mismatch or breaches) or (breaches and blame.hung):
        longrepr.headline("not every rank finished the test", site)
        longrepr.tell(narrator.table(rows))
    return longrepr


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
        tell_deaths(longrepr, deaths, narrator)
    if not errors and not deaths:
        waiting = [record for record in records if not record.ready]
        who = name_ranks(record.rank for record in waiting)
        title = f"timeout: {who} did not start within {patience:.0f} s"
        longrepr.headline(title)
        longrepr.tell(title)
        longrepr.tell(narrator.stacks(waiting))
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


def _tell_breaches(
    longrepr: LongRepr,
    breaches: Sequence[Breach],
    records: Sequence[RankRecord],
    narrator: Narrator,
) -> None:
    for breach in breaches[: None if narrator.is_verbose else _MOST_BREACHES]:
        steps = breach.steps[min(breach.steps)]
        longrepr.headline(breach.title, steps[-1].site or steps[0].site)
        advice = textwrap.fill(breach.advice, _WIDTH)
        longrepr.tell(f"{breach.title}\n{narrator.steps(breach.steps)}\n{advice}")
        if any(call.module for call in breach.paired.values()):
            longrepr.tell(_last_calls(records, breach.paired, narrator))


def _is_about(breach: Breach, calls: Mapping[int, Operation]) -> bool:
    return any(
        rank in calls and calls[rank].issued == call.issued for rank, call in breach.paired.items()
    )


def _last_calls(
    records: Sequence[RankRecord], at: Mapping[int, Operation], narrator: Narrator
) -> str:
    recent = {record.rank: record.recent_calls for record in records}
    return partings.last_calls(recent, [at[min(at)]], narrator)


def _activity(record: RankRecord, ending: Ending, blame: Blame) -> Activity:
    for rank, failure in blame.expected:
        if rank == record.rank and not record.is_busy:
            message, _, _ = (failure.xfail_reason or message_of(failure)).partition("\n")
            return Activity(f"failed as expected ({message})")
    if record.failures and (awaited := record.failures[0].awaited):
        return Activity(f"lost a peer in {describe(awaited[-1])}", awaited[-1].site)
    return activity_of(record, ending.stuck.get(record.rank))


def tell_deaths(longrepr: LongRepr, deaths: Mapping[int, Exited], narrator: Narrator) -> None:
    accounts: dict[int, tuple[str, str, Frame | None]] = {}
    for rank, death in deaths.items():
        how = describe_exit(death.status)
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
    if left:
        longrepr.tell(_last_calls(records, left, narrator))


def _tell_parameters(longrepr: LongRepr, records: Sequence[RankRecord], narrator: Narrator) -> None:
    title = "the ranks hold this test's parameters in different orders"
    rows = {r.rank: Activity(f"got {r.parameters.shown}") for r in records if r.parameters}
    longrepr.headline(title)
    longrepr.tell(f"{title}: parametrize over a list, not a set\n{narrator.table(rows)}")
