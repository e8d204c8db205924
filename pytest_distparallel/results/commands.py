"""The commands that read reports: `compare`, `baseline` and `matrix`."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from pytest_distparallel.results import matrix, report
from pytest_distparallel.results.files import FileError, write_atomically
from pytest_distparallel.results.known_failures import baseline, is_markable
from pytest_distparallel.results.report import Outcome, Report, Result


def add_to(command: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    """`command(name, summary, epilog)` gives a new one's parser."""
    sub = command(
        "compare",
        "list new failures, new passes and vanished tests",
        "Exits with 1 on a regression, and with 2 if a report cannot be read.",
    )
    sub.add_argument("old", type=Path, metavar="OLD")
    sub.add_argument("new", type=Path, metavar="NEW")
    sub.add_argument(
        "--allow-missing",
        action="store_true",
        help="do not count a vanished or newly skipped test as a regression",
    )
    sub.set_defaults(run=_compare)

    sub = command(
        "baseline",
        "write a known-failures file for a report's failures",
        "Give the file to pytest with --dist-known-failures.",
    )
    sub.add_argument("report", type=Path, metavar="REPORT")
    sub.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    sub.add_argument(
        "--keep-known",
        action="store_true",
        help="also list the failures that the run already expected",
    )
    sub.set_defaults(run=_baseline)

    sub = command(
        "matrix",
        "show suites against devices, as Markdown and as an HTML page",
        "Each report is one column, named after its file.",
    )
    sub.add_argument("reports", type=Path, nargs="+", metavar="REPORT")
    sub.add_argument(
        "--html", type=Path, default="matrix.html", metavar="FILE", help="default: %(default)s"
    )
    sub.add_argument("--markdown", type=Path, metavar="FILE", help="default: standard output")
    sub.set_defaults(run=_matrix)


def _compare(options: argparse.Namespace) -> int:
    old, new = report.load(options.old), report.load(options.new)
    text, regressed = compare(old, new, options.allow_missing)
    print(text)
    return int(regressed)


def _baseline(options: argparse.Namespace) -> int:
    run = report.load(options.report)
    if not run.complete:
        note("the run stopped early, so the tests that it missed have no entries")
    for test in run.tests:
        if test.outcome.is_failure and not is_markable(test):
            note(f"{test.id} has no entry, because an error in collection cannot be expected")
    _emit(baseline(run, options.keep_known), options.output, [options.report])
    return 0


def _matrix(options: argparse.Namespace) -> int:
    columns = matrix.columns_of({path: report.load(path) for path in options.reports})
    _emit(matrix.page(columns), options.html, options.reports)
    _emit(matrix.markdown(columns), options.markdown, options.reports)
    return 0


def _emit(text: str, path: Path | None, inputs: Sequence[Path]) -> None:
    if path is None:
        sys.stdout.write(text)
    elif path.suffix == ".json" or path.resolve() in [source.resolve() for source in inputs]:
        # As in `matrix --html reports/*.json`, where the file's name was forgotten.
        raise FileError(
            f"will not write over {path}, which looks like a report. Name another file."
        )
    else:
        write_atomically(path, text)
        note(f"wrote {path}")


def note(message: str) -> None:
    print(f"distparallel: {message}", file=sys.stderr)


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
