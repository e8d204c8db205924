"""Says what --dist-vary's schedule had done to the ranks when a test failed."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.findings import Activity, describe
from pytest_distparallel.verdict.holds import Hold, Holds, as_it_failed
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.wording import name_ranks

_UNORDERED = (
    "Nothing makes the one wait for the other here. Unless the test fails in any order of the "
    "ranks,\na barrier is missing."
)
_TO_DO = {"made": "make", "removed": "remove"}


def explain(holds: Holds, records: Sequence[RankRecord], narrator: Narrator) -> str:
    """Empty if no rank was held."""
    then, schedule = as_it_failed(holds, records), holds.schedule
    if schedule.kind == "together":
        return _explain_check_then_act(then, narrator)
    if not (then.held or then.released):
        return ""
    leader, *_, last = schedule.order
    how = f"held rank {last} back" if schedule.kind == "behind" else f"let rank {leader} run ahead"
    title = f"This variation {how} as far as the ranks' calls allow"
    if len(schedule.order) > 2:
        title += f", with turns in the order {', '.join(map(str, schedule.order))}"
    # What befalls every rank, early or late, is no matter of their order.
    is_everyones = all(any(not failure.awaited for failure in r.failures) for r in records)
    rows = {} if is_everyones else _whereabouts(then)
    lines = [f"{title}:", narrator.table(rows)] if rows else [f"{title}."]
    if holds.file_race:
        (one, first), (other, second) = holds.file_race
        steps = [
            ([one], [Activity(f"{first.verb} {first.path}", first.site)]),
            ([other], [Activity(f"only then {second.verb} {_again(first, second)}", second.site)]),
        ]
        lines += [
            "No call orders these two, so it seems that a barrier is missing:",
            narrator.align(steps),
        ]
    elif rows:
        lines.append(_UNORDERED)
    return "\n".join(lines)


def _again(first: m.FileUse, second: m.FileUse) -> str:
    return "it" if first.path == second.path else second.path


def _whereabouts(then: Holds) -> dict[int, Activity]:
    rows = {rank: _held(hold) for rank, hold in then.held.items() if then.failed}
    for rank in then.failed:
        if hold := then.released.get(rank):
            for other, call in hold.until.items():
                doing = f"had gone on to wait in {describe(call)}" if call else "had finished"
                rows[other] = Activity(doing, call.site if call else None)
            rows[rank] = Activity(f"{_held(hold).doing}, and failed as it went on", hold.at.site)
        elif rows:
            rows[rank] = Activity("ran on meanwhile, and failed")
    return rows


def _held(hold: Hold) -> Activity:
    if hold.at.after is None:
        return Activity("stood at the start of the test, before its fixtures", hold.at.site)
    return Activity(f"stood just after {describe(hold.at.after)}", hold.at.site)


def _explain_check_then_act(then: Holds, narrator: Narrator) -> str:
    changes = {rank: use for rank, hold in then.released.items() if (use := hold.at.before)}
    paths = {changes[rank].path for rank in then.failed & changes.keys()}
    rows = {
        rank: Activity(f"stood ready to {_TO_DO[use.verb]} {use.path}", use.site)
        for rank, use in changes.items()
        if use.path in paths
    }
    if len(rows) < 2:
        return ""
    return (
        f"This variation held {name_ranks(rows)} back until each was about to change one path:\n"
        f"{narrator.table(rows)}\n"
        "Nothing orders them. If each first looked whether it exists, a barrier is missing: leave "
        "the change\nto one rank, and have the others wait for it."
    )
