"""Reports what the device refused as unsupported, and tells of tests that never used it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from pytest_distparallel.outcomes import REFUSED_FIELD, UNSUPPORTED_PREFIX, UNUSED_FIELD
from pytest_distparallel.sim.extension import extension
from pytest_distparallel.sim.refusals import refusal_in

_TESTS_NAMED = 3


def skip_if_refused(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
) -> None:
    if report.failed and call.excinfo and (refusal := refusal_in(call.excinfo.value)):
        line = (item.location[1] or 0) + 1
        report.outcome = "skipped"
        report.longrepr = str(item.path), line, f"Skipped: {UNSUPPORTED_PREFIX}{refusal}"
        setattr(report, REFUSED_FIELD, True)


def note_if_unused(report: pytest.TestReport, launches_before: int = 0) -> None:
    if report.when == "call" and extension().launch_count() == launches_before:
        setattr(report, UNUSED_FIELD, True)


class Refusals:
    """A pytest plugin, wherever tests run."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        skip_if_refused(item, call, report)
        return report


class UnusedDevice:
    """A pytest plugin for plain `sim`, beside which code that is written for CUDA uses the CPU."""

    def __init__(self) -> None:
        self._launches_before = 0
        self._tests: dict[str, None] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._launches_before = extension().launch_count()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        note_if_unused(report, self._launches_before)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if getattr(report, UNUSED_FIELD, False) and not report.skipped:
            self._tests[report.nodeid] = None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (tests := list(self._tests)):
            return
        rest = f" and {len(tests) - _TESTS_NAMED} more" * (len(tests) > _TESTS_NAMED)
        terminalreporter.write_line(
            f"distparallel: {', '.join(tests[:_TESTS_NAMED])}{rest} never used sim; "
            'for code that says "cuda" or "nccl", pass --dist-device=sim:cuda',
            yellow=True,
        )
