"""Private names of syrupy, allure-pytest and pytest-benchmark, and the patches of the first two."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest


def syrupy_session(config: pytest.Config) -> Any:
    return getattr(config, "_syrupy", None)


def watch_snapshot_assertions(note: Callable[[type, Any], None]) -> None:
    """Call `note(extension's class, result)` after each, and leave its file unwritten."""
    from syrupy.assertion import SnapshotAssertion

    compare = SnapshotAssertion._assert

    def noted(self: Any, data: Any) -> bool:
        extension = self.extension
        extension.write_immediately = False
        outcome = compare(self, data)
        note(type(extension), self.executions[self.num_executions - 1])
        return outcome

    SnapshotAssertion._assert = noted  # type: ignore[method-assign]


def allure_id(listener: Any, item: pytest.Item) -> str | None:
    """That of a test's result, while the test is running."""
    return listener._cache.get(item.nodeid)


def filter_allure_files(keep: Callable[[Any], bool]) -> None:
    """Write only the results and containers for which `keep` is true."""
    from allure_commons.logger import AllureFileLogger

    write = AllureFileLogger._report_item

    def filtered(self: Any, item: Any) -> None:
        if keep(item):
            write(self, item)

    AllureFileLogger._report_item = filtered  # type: ignore[method-assign]


def is_timing_benchmarks(config: pytest.Config) -> bool:
    session = getattr(config, "_benchmarksession", None)
    return session is not None and not (session.disabled or session.skip)
