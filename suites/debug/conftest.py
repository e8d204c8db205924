from __future__ import annotations

from typing import Any

import pytest

from pytest_distparallel import World, unsupported
from pytest_distparallel.devices import imports_may_start_a_driver
from pytest_distparallel.suites.debug import internals


def pytest_collection_finish(session: pytest.Session) -> None:
    """Make DebugMode's slow imports once, before ranks are forked, if a selected test uses it."""
    used = any("debug_mode" in getattr(item, "fixturenames", ()) for item in session.items)
    if used and not imports_may_start_a_driver():
        internals.import_what_debug_mode_needs()


@pytest.fixture
def debug_mode() -> Any:
    """torch's DebugMode class."""
    return internals.find_debug_mode() or unsupported("needs the DebugMode of torch 2.10 or later")


@pytest.fixture
def several_ranks(world: World) -> None:
    if world.size == 1:
        pytest.skip("one rank has nobody to communicate with")
