"""The reports on a watched world. They are text, as `distparallel run` has no pytest."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pytest_distparallel.outcomes import Fault
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.protocol.watching import Report
from pytest_distparallel.verdict import blame, pairing
from pytest_distparallel.verdict.backlog import unanswered
from pytest_distparallel.verdict.explain import stall
from pytest_distparallel.verdict.explain.breaches import tell_breaches
from pytest_distparallel.verdict.explain.failure import explain, tell_leftovers
from pytest_distparallel.verdict.explain.longrepr import LongRepr
from pytest_distparallel.verdict.explain.narrator import Narrator, activity_of, awaited_by
from pytest_distparallel.verdict.findings import Activity, Breach, describe
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.rules.agreement import mismatch_of
from pytest_distparallel.wording import name_ranks

_FAILED = Activity("has failed or died")


def _report(longrepr: LongRepr, fault: Fault | None) -> Report:
    crash = (serialised := longrepr.serialised())["reprcrash"]
    site = Frame(crash["path"], crash["lineno"], "") if crash["path"] else None
    return Report(crash["message"], LongRepr.text_of(serialised), site, fault and fault.value)


def breach(
    found: Breach,
    records: Sequence[RankRecord],
    narrator: Narrator,
    fault: Fault | None = Fault.FAILED,
) -> Report:
    tell_breaches(longrepr := LongRepr(), [found], records, narrator)
    return _report(longrepr, fault)


def unmatched(records: Sequence[RankRecord], narrator: Narrator) -> Report:
    rows = {record.rank: activity_of(record, None) for record in records}
    tell_leftovers(longrepr := LongRepr(), records, rows, narrator)
    return _report(longrepr, Fault.FAILED)


def hang(records: Sequence[RankRecord], ending: Ending, narrator: Narrator) -> Report:
    found = blame.assign(records, None, ending)
    return _report(explain(records, ending, found, (), narrator), Fault.HUNG)


def ending(
    records: Sequence[RankRecord],
    failed: Collection[int],
    dead: Collection[int],
    allow: Collection[str],
    narrator: Narrator,
) -> Report | None:
    """What the calls show of why a world's processes failed, or were ended.

    A test may expect the backend's error, but not that a rank dies of data of the wrong size.
    """
    calls = {record.rank: record.history.operations for record in records}
    if not failed and not any(record.history.broken for record in records):
        return None
    if "call-mismatch" not in allow and (paired := pairing.first_mismatch(calls)):
        is_of_size = len({call.name for call in paired.values() if call.peer is None}) < 2
        has_killed = any(rank in dead and calls[rank][-1] is paired[rank] for rank in paired)
        fault = Fault.FAILED if is_of_size and has_killed else None
        return breach(mismatch_of(paired), records, narrator, fault)
    left = unanswered(calls)
    # A rank that failed outside any call has told of that itself.
    is_told = any((missing & {*failed}) - left.keys() for _, missing in left.values())
    if not left or (is_told and left.keys() <= {*failed}):
        return None
    rows = {r.rank: _FAILED if r.rank in failed else activity_of(r, None) for r in records} | {
        rank: Activity(f"got no answer to {describe(call)}", call.site)
        for rank, (call, _) in left.items()
    }
    title = "the ranks' calls do not pair up"
    return Report(title, f"{title}\n{narrator.table(rows)}")


def standstill(
    records: Sequence[RankRecord], failed: Collection[int], size: int, narrator: Narrator
) -> Report | None:
    living = [r for r in records if r.is_busy and r.rank not in failed]
    if not (awaited := [call for record in living if (call := awaited_by(record))]):
        return None
    rows = dict.fromkeys(range(size), Activity("has not made its process group here"))
    rows |= {record.rank: activity_of(record, None) for record in records}
    rows |= dict.fromkeys(failed, _FAILED)
    title = "a world stands still"
    parts = [f"{title}\n{narrator.table(rows)}"]
    if len(records) == size and not failed:
        parts.append(stall.obstacles(living, narrator))
    return Report(title, "\n".join(filter(None, [*parts, *stall.story(living, awaited, narrator)])))


def awaited_lines(records: Sequence[RankRecord]) -> object:
    return frozenset(call.site for record in records if (call := awaited_by(record)))


def absence(present: Collection[int], size: int) -> str:
    return (
        f"only {name_ranks(present)} of a world of {size} reported from this machine. One machine "
        "is served, so the others' calls go unchecked, and no deadlock can be proved"
    )
