"""Gives other plugins their part in a distributed test: their hooks, their data and late marks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.controller.work import Attempt
from pytest_distparallel.integrations import plugins
from pytest_distparallel.integrations.bookkeepers import Bookkeepers
from pytest_distparallel.options import Options
from pytest_distparallel.protocol.messages import Expectation
from pytest_distparallel.verdict.judging import Verdict


class OtherPlugins:
    def __init__(self, session: pytest.Session, options: Options) -> None:
        self._config = config = session.config
        self.bookkeepers = Bookkeepers(config, options.bookkeepers)
        self._couriers = plugins.couriers(config)
        self._have_books = self.bookkeepers.have_books(session.items)

    def need_one_test_at_a_time(self) -> bool:
        return self._have_books or plugins.act_between_tests(self._config)

    def parcels_for(self, item: pytest.Item) -> dict[str, Any]:
        return {name: courier.pack_for_ranks(item) for name, courier in self._couriers.items()}

    def around(self, item: pytest.Item, work: Callable[[], Attempt]) -> Attempt:
        for courier in self._couriers.values():
            courier.before_test(item)
        attempt, error = self.bookkeepers.around(item, work)
        if attempt is None:
            return Attempt(_stopped(item, error))
        if error and attempt.verdict.outcome != "failed":
            attempt = replace(attempt, verdict=Verdict.failure(f"{type(error).__name__}: {error}"))
        for name, courier in self._couriers.items():
            parcels = {
                record.rank: parcel
                for record in attempt.records
                if record.finished and (parcel := record.finished.parcels.get(name))
            }
            if objection := courier.unpack(item, parcels, _has_passed(attempt)):
                attempt = replace(attempt, verdict=Verdict.failure(objection))
        return attempt

    def after_reports(self, item: pytest.Item, attempt: Attempt, size: int) -> None:
        for courier in self._couriers.values():
            courier.after_reports(item, _has_passed(attempt) and len(attempt.records) == size)


def _has_passed(attempt: Attempt) -> bool:
    return attempt.verdict.outcome in ("passed", "xpassed")


def _stopped(item: pytest.Item, error: BaseException | None) -> Verdict:
    """For a test that a bookkeeper has kept from running."""
    if isinstance(error, pytest.skip.Exception):
        return skipped(item, error.msg or "")
    if isinstance(error, pytest.xfail.Exception):
        return Verdict("xfailed", "setup", xfail_reason=error.msg or "")
    return Verdict.failure(f"{type(error).__name__}: {error}", "setup")


class LateMarks:
    def __init__(self, items: Iterable[pytest.Item]) -> None:
        # Kept, so that no later mark gets the id of one of them.
        self._on_ranks = {id(mark): mark for item in items for mark in item.iter_markers()}

    def of(self, item: pytest.Item) -> list[pytest.Mark]:
        # An unconditional skip needs no ranks either. A skipif may depend on the rank.
        marks = item.iter_markers()
        return [mark for mark in marks if id(mark) not in self._on_ranks or mark.name == "skip"]

    def apply(self, item: pytest.Item) -> Verdict | Expectation | None:
        """The verdict if the marks keep the test from running, else their xfail if one applies."""
        if not (late := self.of(item)):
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
