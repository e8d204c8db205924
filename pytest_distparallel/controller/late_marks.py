"""Skip and xfail marks that were added after collection, which no rank has."""

from __future__ import annotations

from collections.abc import Iterable

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.protocol.messages import Expectation
from pytest_distparallel.verdict.judging import Verdict


class LateMarks:
    def __init__(self, items: Iterable[pytest.Item]) -> None:
        # Kept, so that no later mark gets the id of one of them.
        self._on_ranks = {id(mark): mark for item in items for mark in item.iter_markers()}

    def apply(self, item: pytest.Item) -> Verdict | Expectation | None:
        """The verdict if the marks keep the test from running, else their xfail if one applies."""
        late = [mark for mark in item.iter_markers() if id(mark) not in self._on_ranks]
        # An unconditional skip needs no ranks either. A skipif may depend on the rank.
        late += item.iter_markers("skip")
        if not late:
            return None
        try:
            reason = private_pytest.skip_reason(item, late)
            expected = private_pytest.expected_failure(item, late) if reason is None else None
        except (Exception, pytest.fail.Exception) as error:
            return Verdict.failure(f"a skip or xfail mark cannot be evaluated: {error}", "setup")
        if reason is not None:
            return skipped(item, reason)
        if expected is None:
            return None
        if not expected.run:
            return Verdict("xfailed", "setup", xfail_reason=f"[NOTRUN] {expected.reason}")
        return Expectation(expected.reason, expected.strict, expected.raises)


def skipped(item: pytest.Item, reason: str) -> Verdict:
    path, line, _ = item.reportinfo()
    return Verdict("skipped", "setup", (str(path), (line or 0) + 1, f"Skipped: {reason}"))
