"""What changed between two reports."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum

from pytest_distparallel.results.report import Outcome, Report, Result


class Change(Enum):
    NEW_FAILURE = "New failures"
    NOW_SKIPPED = "Passed before, now skipped"
    VANISHED = "Vanished tests"
    NEW_PASS = "New passes"


@dataclass(frozen=True)
class Difference:
    id: str
    old: Result | None
    new: Result | None


def classify(old: Result | None, new: Result | None) -> Change | None:
    before = old.outcome if old else None
    if new is None:
        return Change.VANISHED
    if new.outcome is Outcome.PASSED:
        return None if before is Outcome.PASSED else Change.NEW_PASS
    if before is Outcome.PASSED:
        skipped = new.outcome in (Outcome.SKIPPED, Outcome.UNSUPPORTED)
        return Change.NOW_SKIPPED if skipped else Change.NEW_FAILURE
    failed_before = before is not None and (before.is_failure or before is Outcome.KNOWN_FAILURE)
    return Change.NEW_FAILURE if new.outcome.is_failure and not failed_before else None


def differences(old: Report, new: Report) -> dict[Change, list[Difference]]:
    before, after = ({test.id: test for test in report.tests} for report in (old, new))
    found = defaultdict(list)
    for test_id in before | after:
        difference = Difference(test_id, before.get(test_id), after.get(test_id))
        if change := classify(difference.old, difference.new):
            found[change].append(difference)
    return {change: found[change] for change in Change if change in found}


def compare(old: Report, new: Report, allow_missing: bool = False) -> tuple[str, bool]:
    """The text for the user, and whether NEW is a regression."""
    found = differences(old, new)
    lines = [f"old: {old.setting}", f"new: {new.setting}"]
    for change, tests in found.items():
        lines += ["", f"{change.value} ({len(tests)}):", *map(_line, tests)]
    excused = (Change.NOW_SKIPPED, Change.VANISHED) if allow_missing else ()
    causes = [
        f"{change.value.lower()}: {len(tests)}"
        for change, tests in found.items()
        if change not in (Change.NEW_PASS, *excused)
    ]
    if not new.complete:
        causes.append("the new run stopped early")
    if not old.complete:
        lines += ["", "The old run stopped early, so the tests that it missed count as new."]
    lines += ["", f"Regression ({'; '.join(causes)})." if causes else "No regression."]
    return "\n".join(lines), bool(causes)


def _line(difference: Difference) -> str:
    old, new = (r.outcome.label if r else "absent" for r in (difference.old, difference.new))
    message = f": {difference.new.message}" if difference.new and difference.new.message else ""
    return f"  {difference.id}  {old} -> {new}{message}"
