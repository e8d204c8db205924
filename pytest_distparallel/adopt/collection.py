"""Adopting a test, or leaving it to its own harness, to be watched. The adapters share this."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_distparallel.adopt.launcher import Launcher

_IS_ADOPTED: pytest.StashKey[bool] = pytest.StashKey()
# Why no adapter takes a test.
LEFT_FOR: pytest.StashKey[str] = pytest.StashKey()
LAUNCHER_NAME = "distparallel-launcher"


def adopt(item: pytest.Item, size: object) -> None:
    """`size` is a forecast, for known failures and reports: each launch states its own."""
    if item.get_closest_marker("world") is None:
        sizes = (size,) if type(size) is int and size > 0 else ()
        item.add_marker(pytest.mark.world(*sizes))
        item.stash[_IS_ADOPTED] = True


def is_adopted(item: pytest.Item) -> bool:
    return _IS_ADOPTED in item.stash


def leave(item: pytest.Item, reason: str) -> None:
    item.stash[LEFT_FOR] = reason


def launcher_of(item: pytest.Item) -> Launcher:
    launcher: Any = item.config.pluginmanager.get_plugin(LAUNCHER_NAME)
    return launcher


def find_override(cls: type, harness: type, names: Iterable[str]) -> str | None:
    """Says which of the harness's methods a class has changed, if any: we would bypass it."""
    for name in names:
        owner = next((each for each in cls.__mro__ if name in vars(each)), harness)
        if owner not in harness.__mro__:
            return f"{owner.__name__} overrides {name}"
    return None
