"""Plugins that keep the session's books through the hooks that run a test.

No rank sees every test, or knows a test's verdict. So these plugins' hooks are called in the pytest
process, around the ranks' work and with its one result, as in an xdist worker.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import pytest

from pytest_distparallel.compat import private_pytest

T = TypeVar("T")

# pytest-dependency and pytest-depends.
_KNOWN = ("dependency", "pytest_dependency", "depends", "pytest_depends")
_KNOWN_MARKS = {"dependency", "depends"}
# It also stays on the ranks, where it gathers steps and attachments.
ALLURE = "allure_listener"
_HOOKS = tuple(f"pytest_runtest_{name}" for name in ("setup", "call", "teardown", "makereport"))


def _named(config: pytest.Config, name: str) -> list[object]:
    """By the name of its entry point, or of its module."""
    return [
        plugin
        for registered, plugin in config.pluginmanager.list_name_plugin()
        if plugin is not None and name in (registered, getattr(plugin, "__name__", None))
    ]


def plugins_of(config: pytest.Config, named: Sequence[str]) -> list[object]:
    return [plugin for name in (*_KNOWN, *named) for plugin in _named(config, name)]


def leave_books_to_controller(config: pytest.Config, named: Sequence[str]) -> None:
    """On a rank."""
    if plugins := plugins_of(config, named):
        private_pytest.remove_hooks(
            config, lambda hook, plugin: hook in _HOOKS and plugin in plugins
        )


class Bookkeepers:
    """A pytest plugin, which stands in for pytest's runner when the bookkeepers are called."""

    def __init__(self, config: pytest.Config, named: Sequence[str]) -> None:
        if unknown := [name for name in named if not _named(config, name)]:
            raise pytest.UsageError(
                f"--dist-bookkeeper={unknown[0]}: no plugin of that name is loaded; "
                "--trace-config lists their names"
            )
        self._config, self._manager = config, config.pluginmanager
        self.plugins = plugins_of(config, [ALLURE, *named])
        self._work: Callable[[], None] | None = None
        self._report: pytest.TestReport | None = None
        if self.plugins:
            private_pytest.register_hooks(config, self)

    def have_books(self, items: Iterable[pytest.Item]) -> bool:
        """Not so the known ones in a suite that does not use them."""
        if self.plugins != plugins_of(self._config, []):
            return True
        if getattr(sys.modules.get("pytest_dependency"), "_automark", False):
            return True
        marks = (mark.name for item in items for mark in item.iter_markers())
        return bool(self.plugins) and not _KNOWN_MARKS.isdisjoint(marks)

    def around(
        self, item: pytest.Item, work: Callable[[], T]
    ) -> tuple[T | None, BaseException | None]:
        """The result of `work`, unless a bookkeeper kept it from running, and what one raised."""
        if not self.plugins:
            return work(), None
        own: list[pytest.CallInfo[T]] = []
        # Kept apart, since whatever `work` raises ends the run.
        self._work = lambda: own.append(pytest.CallInfo.from_call(work, "call"))
        try:
            error = self._try("setup", item) or self._try("call", item)
        finally:
            self._work = None
        late_error = self._try("teardown", item, nextitem=None)
        if own and own[0].excinfo:
            raise own[0].excinfo.value
        return own[0].result if own else None, error or late_error

    def _try(self, phase: str, item: pytest.Item, **more: Any) -> BaseException | None:
        call = pytest.CallInfo.from_call(
            lambda: self._call(phase, item, **more),
            "call",
            reraise=(KeyboardInterrupt, pytest.exit.Exception),
        )
        return call.excinfo and call.excinfo.value

    def tell(self, item: pytest.Item, report: pytest.TestReport) -> None:
        if self.plugins:
            self._report = report
            call = pytest.CallInfo.from_call(lambda: _raise_for(report), report.when)
            try:
                self._call("makereport", item, call=call)
            finally:
                self._report = None

    def _call(self, phase: str, item: pytest.Item, **more: Any) -> None:
        name = f"pytest_runtest_{phase}"
        in_reach = {each.plugin for each in getattr(item.ihook, name).get_hookimpls()}
        others = self._manager.get_plugins() - in_reach.intersection([*self.plugins, self])
        self._manager.subset_hook_caller(name, others)(item=item, **more)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        if self._work:
            self._work()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_makereport(self) -> pytest.TestReport | None:
        return self._report


def _raise_for(report: pytest.TestReport) -> None:
    if report.skipped and isinstance(report.longrepr, tuple):
        pytest.skip(report.longrepr[2].removeprefix("Skipped: "))
    if not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        pytest.fail(crash.message if crash else report.longreprtext)
