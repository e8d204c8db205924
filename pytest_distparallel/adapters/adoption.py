"""What the adapters share: taking a test on, or leaving it to its own harness and saying so."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel.controller.marking import LAUNCHES_RANKS
from pytest_distparallel.verdict.wording import count

if TYPE_CHECKING:
    from pytest_distparallel.controller.lending import Lender

_REASON = pytest.StashKey[str]()
_REPORT_FIELD = "distparallel_not_adopted"


def adopt(item: pytest.Item, size: object) -> None:
    """`size` is a forecast, for known failures and reports: each launch states its own."""
    if item.get_closest_marker("world") is None:
        sizes = (size,) if type(size) is int and size > 0 else ()
        item.add_marker(pytest.mark.world(*sizes))
        item.stash[LAUNCHES_RANKS] = True


def is_adopted(item: pytest.Item) -> bool:
    return LAUNCHES_RANKS in item.stash


def leave(item: pytest.Item, reason: str) -> None:
    item.stash[_REASON] = reason


def lender_of(item: pytest.Item) -> Lender:
    from pytest_distparallel.controller.lending import PLUGIN_NAME

    lender: Any = item.config.pluginmanager.get_plugin(PLUGIN_NAME)
    return lender


def find_override(cls: type, harness: type, names: Iterable[str]) -> str | None:
    """Says which of the harness's methods a class has changed, if any: we would bypass it."""
    for name in names:
        owner = next((each for each in cls.__mro__ if name in vars(each)), harness)
        if owner not in harness.__mro__:
            return f"{owner.__name__} overrides {name}"
    return None


class Leftovers:
    """A pytest plugin. The reasons travel in reports, since xdist's main process has no items."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _REASON in item.stash:
            setattr(report, _REPORT_FIELD, item.stash[_REASON])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if reason := getattr(report, _REPORT_FIELD, None):
            self._reasons[report.nodeid] = reason

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        groups = Counter(
            (nodeid.partition("[")[0].rpartition("::")[0], reason)
            for nodeid, reason in self._reasons.items()
        )
        for (parent, reason), tests in groups.items():
            terminalreporter.write_line(
                f"distparallel: left {count(tests, 'test')} of {parent} to "
                f"{'its' if tests == 1 else 'their'} own harness: {reason}",
                yellow=True,
            )
