"""Says at the end of a run how many tests were adopted, and how many watched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from pytest_distparallel.adopt.collection import LEFT_FOR, launcher_of
from pytest_distparallel.outcomes import WATCHED_FIELD
from pytest_distparallel.wording import count

_REASON_FIELD = "distparallel_not_adopted"
_ADOPTED_FIELD = "distparallel_adopted"


class Summary:
    """A pytest plugin. The facts travel in reports, since xdist's main process has no items."""

    def __init__(self) -> None:
        self._adopted: set[str] = set()
        self._watched: set[str] = set()
        self._reasons: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if LEFT_FOR in item.stash:
            setattr(report, _REASON_FIELD, item.stash[LEFT_FOR])
        if (launcher := launcher_of(item)) and item in launcher.ran_on_ranks:
            setattr(report, _ADOPTED_FIELD, True)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for field, tests in ((_ADOPTED_FIELD, self._adopted), (WATCHED_FIELD, self._watched)):
            if hasattr(report, field):
                tests.add(report.nodeid)
        if reason := getattr(report, _REASON_FIELD, None):
            self._reasons[report.nodeid] = reason

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        groups = Counter(
            (nodeid.partition("[")[0].rpartition("::")[0], reason)
            for nodeid, reason in self._reasons.items()
            if nodeid in self._watched
        )
        is_verbose, reasons = config.get_verbosity() > 0, {reason for _, reason in groups}
        for (parent, reason), tests in groups.items() if is_verbose else ():
            terminalreporter.write_line(
                f"distparallel: left {count(tests, 'test')} of {parent} to "
                f"{'its' if tests == 1 else 'their'} own harness: {reason}"
            )
        line = f"distparallel: {count(len(self._adopted), 'test')} adopted, "
        line += f"{len(self._watched)} watched"
        if reasons and not is_verbose:
            is_all = len(reasons) == 1 and groups.total() == len(self._watched)
            line += f" ({reasons.pop() if is_all else '-v says why'})"
        terminalreporter.write_line(line, yellow=not (self._adopted or self._watched))
