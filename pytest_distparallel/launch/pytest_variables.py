"""The variables that shape a pytest run. Changing them later has no effect on it, nor on ranks."""

from __future__ import annotations

import os
from collections.abc import Callable

import pytest

_NO_AUTOLOAD = "PYTEST_DISABLE_PLUGIN_AUTOLOAD"
_NAMES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", _NO_AUTOLOAD)
_AT_START = pytest.StashKey[dict[str, str]]()


def remember(config: pytest.Config) -> None:
    config.stash[_AT_START] = {name: os.environ[name] for name in _NAMES if name in os.environ}


def environment_for_ranks(config: pytest.Config) -> dict[str, str]:
    others = {name: value for name, value in os.environ.items() if name not in _NAMES}
    return others | config.stash[_AT_START]


def shut_out_plugins() -> Callable[[], None]:
    """For a pytest that is about to start here. Returns what puts the variables back."""
    before = {name: os.environ.pop(name) for name in _NAMES if name in os.environ}
    os.environ[_NO_AUTOLOAD] = "1"

    def put_back() -> None:
        del os.environ[_NO_AUTOLOAD]
        os.environ.update(before)

    return put_back
