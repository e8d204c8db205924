"""expecttest: with EXPECTTEST_ACCEPT set, ranks propose texts and one process writes them.

It writes when the run ends, so that no rank ever sees a file whose lines have moved.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple
from importlib import util
from typing import Any

import pytest

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.protocol.messages import Snapshot
from pytest_distparallel.verdict.records import RankRecord

_ASSERTION = Patch(
    Where.LIBRARIES,
    "`expecttest.assert_expected_inline`, with `EXPECTTEST_ACCEPT`",
    "The pytest process writes the snapshots",
)

REPORT_FIELD = "distparallel_snapshots"


def record_instead_of_writing() -> Callable[[], list[Snapshot]]:
    """On a rank. Returns the function that hands over what has been recorded."""
    recorded: dict[Snapshot, None] = {}

    def take() -> list[Snapshot]:
        taken = list(recorded)
        recorded.clear()
        return taken

    if not os.environ.get("EXPECTTEST_ACCEPT") or util.find_spec("expecttest") is None:
        return take
    import expecttest

    original = expecttest.assert_expected_inline

    def record(actual: str, expect: str, skip: int = 0, **options: Any) -> None:
        if not os.environ.get("EXPECTTEST_ACCEPT"):
            return original(actual, expect, skip + 1, **options)
        if filters := options.get("expect_filters"):
            actual = expecttest.replace_many(filters, actual)
        caller = sys._getframe(1 + skip)
        at = options.get("pos") or expecttest.PositionInfo(
            caller.f_code.co_filename, caller.f_lineno
        )
        recorded[Snapshot(at.filename, at.lineno, actual, actual != expect)] = None

    replace_inline_assertion(record)
    return take


def proposals(records: Sequence[RankRecord]) -> list[tuple[Any, ...]]:
    """For a report's field, in a form that survives xdist."""
    finished = (record.finished for record in records if record.finished)
    return [astuple(snapshot) for each in finished for snapshot in each.snapshots]


class SnapshotWriter:
    """A pytest plugin for the main process."""

    def __init__(self) -> None:
        self._proposals: dict[tuple[str, int], dict[str, bool]] = {}
        self._notes: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for file, line, text, changed in getattr(report, REPORT_FIELD, ()):
            self._proposals.setdefault((file, line), {})[text] = changed

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for (file, line), texts in sorted(self._proposals.items()):
            try:
                if len(texts) > 1:
                    raise AssertionError("several tests gave it different texts")
                ((text, changed),) = texts.items()
                if changed:
                    _write(file, line, text)
                    self._notes.append(f"accepted the snapshot at {file}:{line}")
            except (AssertionError, OSError) as error:
                self._notes.append(f"did not accept the snapshot at {file}:{line}: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for note in self._notes:
            terminalreporter.write_line(note)


def _write(file: str, line: int, text: str) -> None:
    import expecttest

    with contextlib.redirect_stdout(io.StringIO()):
        expecttest.assert_expected_inline(text, text + "?", pos=expecttest.PositionInfo(file, line))


def replace_inline_assertion(replacement: Callable[..., None]) -> None:
    import expecttest

    original = expecttest.assert_expected_inline
    # Test modules have imported the function by name.
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is original:
                _ASSERTION.set_item(vars(module), name, replacement)
