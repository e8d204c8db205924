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
_NO_ADAPTER = "no adapter takes its launcher"
_MOST_NAMED = 2


class Summary:
    """A pytest plugin. The facts travel in reports, since xdist's main process has no items."""

    def __init__(self) -> None:
        self._adopted: dict[str, None] = {}
        self._watched: dict[str, None] = {}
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
                tests[report.nodeid] = None
        if reason := getattr(report, _REASON_FIELD, None):
            self._reasons[report.nodeid] = reason

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        reasons = {nodeid: self._reasons.get(nodeid) for nodeid in self._watched}
        line = f"{count(len(self._adopted), 'test')} adopted, {len(reasons)} watched"
        if config.get_verbosity() > 0:
            groups = Counter(
                (_parent_of(n), reason or _NO_ADAPTER) for n, reason in reasons.items()
            )
            for (parent, reason), tests in groups.items():
                terminalreporter.write_line(
                    f"distparallel: left {count(tests, 'test')} of {parent} to "
                    f"{'its' if tests == 1 else 'their'} own harness: {reason}"
                )
        elif len(reasons) > _MOST_NAMED:
            line += " (-v lists them)"
        elif reasons:
            line += ": " + ", ".join(f"{n} ({why})" if why else n for n, why in reasons.items())
        terminalreporter.write_line(f"distparallel: {line}", yellow=not (self._adopted or reasons))


def _parent_of(nodeid: str) -> str:
    return nodeid.partition("[")[0].rpartition("::")[0]
