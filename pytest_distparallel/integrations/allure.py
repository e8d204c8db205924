"""allure-pytest: the pytest process writes the one result, with a step for each rank's steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pytest

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.integrations.bookkeepers import ALLURE
from pytest_distparallel.integrations.couriers import Courier

_FILES = Patch(
    Where.LIBRARIES,
    "allure-pytest's writing of results",
    "The pytest process writes the one result",
)

# What `allure.dynamic` can set, and add to.
_TEXTS = ("name", "description", "descriptionHtml")
_LISTS = ("labels", "links", "parameters")


class AllureSteps(Courier):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._listener: Any = config.pluginmanager.get_plugin(ALLURE)
        self._running: tuple[pytest.Item, str] | None = None
        # From this rank's ids of results to those of the pytest process.
        self._ids: dict[str | None, str] = {}
        self._result: Any = None

    def pack_for_ranks(self, item: pytest.Item) -> Any:
        return allure_id(self._listener, item)

    def unpack_on_rank(self, item: pytest.Item, parcel: Any) -> None:
        if self._running is None:
            filter_allure_files(self._is_to_be_written)
        self._running, self._result = (item, parcel), None

    def _is_to_be_written(self, record: Any) -> bool:
        """A fixture's container is, under the one result of each of its tests."""
        from allure_commons.model2 import TestResult

        assert self._running is not None
        item, common_id = self._running
        if isinstance(record, TestResult):
            self._ids[record.uuid], self._result = common_id, _plain(record)
            return False
        self._ids[allure_id(self._listener, item)] = common_id
        if hasattr(record, "children"):
            record.children = [self._ids.get(child, child) for child in record.children]
        return True

    def pack_on_rank(self) -> Any:
        return self._result

    def unpack(self, item: pytest.Item, parcels: Mapping[int, Any], passed: bool) -> None:
        result = self._listener.allure_logger.get_test(self.pack_for_ranks(item))
        for rank, theirs in parcels.items() if result else ():
            if "steps" in theirs or "attachments" in theirs:
                kept = ("steps", "attachments", "status", "start", "stop")
                step = {name: theirs[name] for name in kept if name in theirs}
                result.steps.append(step | {"name": f"rank {rank}"})
            if rank == min(parcels):
                vars(result).update({name: theirs[name] for name in _TEXTS if name in theirs})
                vars(result).update({name: theirs.get(name, []) for name in _LISTS})


def _plain(record: Any) -> dict[str, Any]:
    import attr

    return attr.asdict(record, filter=lambda _, value: bool(value) or value is False)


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

    _FILES.set(AllureFileLogger, "_report_item", filtered)
