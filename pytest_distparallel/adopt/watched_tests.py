"""Whatever no adapter takes is watched: puts what the watcher finds into the test's reports."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from distparallel_autoload import WATCHER
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.controller.reports import add_users_lines, write_verdict
from pytest_distparallel.controller.watching import Watch
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import WATCHED_FIELD, Environment, Fault, RunFacts
from pytest_distparallel.protocol.watching import Settled
from pytest_distparallel.verdict.judging import judge_watched
from pytest_distparallel.watch import trigger
from pytest_distparallel.watch.service import INTERRUPT

_HANDLER = Patch(
    Where.ADOPTION, "A handler of `SIGURG`", "To end a test whose watched processes are deadlocked"
)
_SIZE: pytest.StashKey[int] = pytest.StashKey()


class ProcessesEnded(pytest.fail.Exception):  # type: ignore[name-defined]
    """Ends a test that waits in vain. Catching it changes nothing."""


class WatchedTests:
    """A pytest plugin. Its hooks are called only for tests that run in the pytest process."""

    def __init__(
        self, watch: Watch, options: Options, checks: str, environment: Environment
    ) -> None:
        self._watch, self._options, self._checks = watch, options, checks
        self._environment, self._is_in_test = environment, False

    def install(self, stack: contextlib.ExitStack) -> None:
        address = self._watch.address
        self._watch.start()
        stack.callback(trigger.VARIABLE.set_item(os.environ, WATCHER, address))
        # Under torchrun, each pytest process has a watcher of its own.
        trigger.arm_in_pytest(address, is_itself_watched=Torchrun.detect() is None)
        stack.callback(trigger.disarm_in_pytest, address)
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(INTERRUPT, self._interrupt)
            stack.callback(_HANDLER.undone_by(lambda: signal.signal(INTERRUPT, before)))

    def _interrupt(self, *_: object) -> None:
        __tracebackhide__ = True
        if self._is_in_test and not self._watch.is_shielded and self._watch.is_stuck():
            raise ProcessesEnded("the processes that the test started have been ended")

    def _interruptible(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._is_in_test = True
        try:
            return (yield)
        finally:
            self._is_in_test = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        options = self._options
        self._watch.begin(item.nodeid, self._checks, options.allow, options.timeout, False)
        return (yield from self._interruptible())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        return (yield from self._interruptible())

    pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        settled = self._watch.settle(report.failed)
        fault = _amend(item, call, report, settled)
        if fault is Fault.HUNG:
            trigger.leave(has_failed=True)
        trigger.tidy_up()
        if settled.sizes:
            item.stash[_SIZE] = max(settled.sizes)
            setattr(report, WATCHED_FIELD, True)
        if _SIZE in item.stash and (fault or RunFacts.of(report) is None):
            RunFacts(self._environment, item.stash[_SIZE], fault).attach_to(report)
        return report


def _amend(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport, settled: Settled
) -> Fault | None:
    if not settled.faults:
        for each in settled.reports if report.failed else ():
            _add_section(report, "The watched processes", each.text)
        return None
    verdict, own = judge_watched(settled.reports), report.longreprtext if report.failed else ""
    if (reason := _excuse(item)) is not None:
        verdict = replace(verdict, outcome="xfailed", xfail_reason=reason)
    write_verdict(item, report, verdict)
    if call.excinfo and verdict.fault is Fault.HUNG:
        # It only follows from the end of the processes.
        add_users_lines(report, call.excinfo)
    elif own:
        _add_section(report, "The test's own failure", own)
    return verdict.fault


def _excuse(item: pytest.Item) -> str | None:
    """The reason of an xfail marker that names no exception."""
    with contextlib.suppress(Exception, pytest.fail.Exception):
        found = private_pytest.expected_failure(item, list(item.iter_markers("xfail")))
        return found.reason if found and found.raises is None else None
    return None


def _add_section(report: pytest.TestReport, title: str, text: str) -> None:
    longrepr: Any = report.longrepr
    if hasattr(longrepr, "addsection"):
        longrepr.addsection(title, text)
    else:
        report.sections.append((title, text))
