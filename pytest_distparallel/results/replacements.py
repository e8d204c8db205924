"""With -v: each reason for which ranks were replaced, and in which tests."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_distparallel.outcomes import REPLACED_FIELD
from pytest_distparallel.wording import count

_TESTS_NAMED = 5


class Replacements:
    """A pytest plugin for the main process."""

    def __init__(self, config: pytest.Config) -> None:
        self._shown = None if config.get_verbosity() > 1 else _TESTS_NAMED
        self._tests: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for reason in getattr(report, REPLACED_FIELD, ()):
            self._tests.setdefault(reason, []).append(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._tests:
            terminalreporter.section("ranks replaced")
        for reason, tests in self._tests.items():
            terminalreporter.line(reason)
            for test in (shown := tests[: self._shown]):
                terminalreporter.line(f"  {test}")
            if rest := len(tests) - len(shown):
                terminalreporter.line(f"  and {count(rest, 'more test')}, which -vv lists")
