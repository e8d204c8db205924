"""Fails a distributed test that is about to run in one process, whatever path led there."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_distparallel import rank
from pytest_distparallel.controller import marks
from pytest_distparallel.options import Settings

_NOT_TAKEN_OVER = (
    "this distributed test was about to run in the pytest process, not on ranks: another plugin "
    "has taken over its run (try -p no:NAME), or it was marked after collection"
)


class OutsideRank(pytest.fail.Exception):  # type: ignore[name-defined]
    """No xfail marker excuses this."""

    def __init__(self, message: str) -> None:
        super().__init__(message, pytrace=False)


class Guard:
    """A pytest plugin, in every run."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if (
            marks.is_distributed(item, self._settings)
            and marks.LAUNCHES_RANKS not in item.stash
            and not item.config.pluginmanager.has_plugin(rank.PLUGIN_NAME)
        ):
            raise OutsideRank(_NOT_TAKEN_OVER)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and call.excinfo.errisinstance(OutsideRank):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        return report
