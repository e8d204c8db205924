"""Gives bookkeepers and couriers their part in a distributed test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from pytest_distparallel.controller.late_marks import skipped
from pytest_distparallel.controller.schedule import Attempt
from pytest_distparallel.integrations import plugins
from pytest_distparallel.integrations.bookkeepers import Bookkeepers
from pytest_distparallel.options import Settings
from pytest_distparallel.verdict.judging import Verdict


class OtherPlugins:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.bookkeepers = Bookkeepers(config, settings.bookkeepers)
        self._couriers = plugins.couriers(config)

    def parcels_for(self, item: pytest.Item) -> dict[str, Any]:
        return {name: courier.pack_for_ranks(item) for name, courier in self._couriers.items()}

    def around(self, item: pytest.Item, work: Callable[[], Attempt]) -> Attempt:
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
