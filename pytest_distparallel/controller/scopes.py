"""Ends fixtures of a wider scope on time, where distributed and ordinary tests are mixed.

Nothing predicts which test a pool will run next. After each test, every pool and this process leave
the scopes that pytest's own next item does not share.
"""

from __future__ import annotations

from collections.abc import Container, Generator
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.originals import os
from pytest_distparallel.controller.pools import Pools, shared_depth
from pytest_distparallel.controller.reports import amend_teardown, record_warnings
from pytest_distparallel.integrations.timeout import TimeoutGuard
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.judging import Verdict

# For an ordinary test. They are not its doing, so a rerun of it must not clear them.
_ERRORS: pytest.StashKey[list[Verdict]] = pytest.StashKey()


class Scopes:
    """A pytest plugin. Its hooks are called only for tests that run in the pytest process."""

    def __init__(
        self, pools: Pools, distributed: Container[pytest.Item], timeouts: TimeoutGuard
    ) -> None:
        self._pools, self._distributed, self._timeouts = pools, distributed, timeouts
        self._pid = os.getpid()

    def leave(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> tuple[Aftermath, dict[str, str]]:
        """After a distributed test, here and on the ranks. Gives what was heard and printed."""
        own_errors, own_output = _leave_own_scopes(item, nextitem)
        self._leave_on_ranks(nextitem)
        heard = self._pools.take_aftermath() + own_errors
        return heard, own_output | self._pools.console.take()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """After an ordinary test, the ranks too leave the scopes that it was the last of."""
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if os.getpid() == self._pid:
                self._timeouts.cancel(item)
                self._leave_on_ranks(nextitem)
                for stream, text in self._pools.console.take().items():
                    item.add_report_section("teardown", stream, text)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # An exception in the teardown would hide the test's own, and fall under its xfail.
        report = yield
        if report.when == "teardown":
            heard = self._pools.take_aftermath()
            record_warnings(item.config, item.nodeid, heard)
            if heard.errors:
                item.stash.setdefault(_ERRORS, []).extend(heard.errors)
            amend_teardown(item, report, item.stash.get(_ERRORS, []), heard.reasons)
        return report

    def _leave_on_ranks(self, nextitem: pytest.Item | None) -> None:
        self._pools.leave_scopes(nextitem.listchain() if nextitem else ())
        if nextitem is None:
            # Now, while there is still a report to tell of how they end.
            self._pools.dismiss()
        if nextitem not in self._distributed:
            self._pools.offer_devices()


def must_leave_own_scopes(item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    scopes = private_pytest.set_up_scopes(item.session)
    return shared_depth(scopes, nextitem.listchain() if nextitem else ()) < len(scopes)


def _leave_own_scopes(
    item: pytest.Item, nextitem: pytest.Item | None
) -> tuple[Aftermath, dict[str, str]]:
    """End the fixtures that ordinary tests set up here, if this test is the last in their scope."""
    if not must_leave_own_scopes(item, nextitem):
        return Aftermath(), {}
    capture: Any = item.config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.resume_global_capture()
    call = pytest.CallInfo.from_call(
        lambda: private_pytest.leave_scopes(item.session, nextitem),
        "teardown",
        reraise=(KeyboardInterrupt, pytest.exit.Exception),
    )
    output = {}
    if capture:
        capture.suspend_global_capture()
        output = dict(zip(("stdout", "stderr"), capture.read_global_capture(), strict=True))
    heard = Aftermath()
    if call.excinfo is not None:
        text = call.excinfo.getrepr(style="short", tbfilter=True)
        title = f"a fixture's teardown failed in the pytest process: {call.excinfo.exconly()}"
        heard = Aftermath((Verdict.failure(f"{title}\n{text}", "teardown"),))
    return heard, {stream: text for stream, text in output.items() if text}
