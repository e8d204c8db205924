"""Which collected tests are distributed, and what each asks of its ranks."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import pytest

from pytest_distparallel.internals import of_pytest
from pytest_distparallel.settings import Demand, MarkerError, Settings
from pytest_distparallel.wire.rank_variables import Torchrun

SIZE_PARAMETER = "_world_size"
# In the stash of a test that stays in the pytest process, and launches ranks from there.
LAUNCHES_RANKS = pytest.StashKey[bool]()


def expand_sizes(metafunc: pytest.Metafunc) -> None:
    """Make one test for each size of `world(2, 4)`."""
    marker = metafunc.definition.get_closest_marker("world")
    if marker is None or len(marker.args) < 2:
        return
    # A bad marker is reported when its test is due, so that the other tests still run.
    with contextlib.suppress(MarkerError):
        sizes = Demand.from_marker(marker).sizes
        metafunc.fixturenames.append(SIZE_PARAMETER)
        ids = [f"world{size}" for size in sizes]
        metafunc.parametrize(SIZE_PARAMETER, sizes, ids=ids, indirect=True)


def uses_world_fixture(item: pytest.Item) -> bool:
    for definition in reversed(of_pytest.fixture_definitions(item, "world")):
        if definition.func.__module__ == "pytest_distparallel.plugin":
            return True
        # A project's own `world` counts only if it builds on ours.
        if "world" not in definition.argnames:
            return False
    return False


def demand_of(item: pytest.Item) -> Demand | None:
    """None for an ordinary test; otherwise at most one size. Raises MarkerError."""
    callspec = getattr(item, "callspec", None)
    on_case = [mark for mark in getattr(callspec, "marks", ()) if mark.name == "world"]
    marker = on_case[-1] if on_case else item.get_closest_marker("world")
    if marker is None:
        return None
    demand = Demand.from_marker(marker)
    if len(demand.sizes) < 2:
        return demand
    if on_case or callspec is None or SIZE_PARAMETER not in callspec.params:
        raise MarkerError(
            f"the world marker gives the sizes {demand.sizes} where pytest cannot make a test for "
            "each (a unittest.TestCase, a pytest.param, or a mark added late): give one size"
        )
    return replace(demand, sizes=(callspec.params[SIZE_PARAMETER],))


def needs_ranks(session: pytest.Session, settings: Settings) -> bool:
    failed = session.testsfailed and not session.config.option.continue_on_collection_errors
    if failed:
        # Under torchrun the other processes must hear of it, or they would wait for this one.
        return Torchrun.detect() is not None
    return any(settings.all_tests or item.get_closest_marker("world") for item in session.items)
