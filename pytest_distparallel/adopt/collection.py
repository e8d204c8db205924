"""What the adapters share: taking a test on, or leaving it to its own harness and saying so."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel.adopt.leftovers import Leftovers
from pytest_distparallel.controller.marks import LAUNCHES_RANKS

if TYPE_CHECKING:
    from pytest_distparallel.adopt.launcher import Lender


def adopt(item: pytest.Item, size: object) -> None:
    """`size` is a forecast, for known failures and reports: each launch states its own."""
    if item.get_closest_marker("world") is None:
        sizes = (size,) if type(size) is int and size > 0 else ()
        item.add_marker(pytest.mark.world(*sizes))
        item.stash[LAUNCHES_RANKS] = True


def is_adopted(item: pytest.Item) -> bool:
    return LAUNCHES_RANKS in item.stash


def leave(item: pytest.Item, reason: str) -> None:
    Leftovers.of(item.config).add(item, reason)


def lender_of(item: pytest.Item) -> Lender:
    from pytest_distparallel.adopt.launcher import PLUGIN_NAME

    lender: Any = item.config.pluginmanager.get_plugin(PLUGIN_NAME)
    return lender


def find_override(cls: type, harness: type, names: Iterable[str]) -> str | None:
    """Says which of the harness's methods a class has changed, if any: we would bypass it."""
    for name in names:
        owner = next((each for each in cls.__mro__ if name in vars(each)), harness)
        if owner not in harness.__mro__:
            return f"{owner.__name__} overrides {name}"
    return None
