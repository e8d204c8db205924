"""pytest-rerunfailures: its options and marker rerun the whole world, not one rank."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_distparallel.verdict.judging import Cause


def should_rerun(item: pytest.Item, attempts: int, causes: Sequence[Cause]) -> bool:
    """After a failed attempt, and its delay."""
    plugin: Any = item.config.pluginmanager.get_plugin("rerunfailures")
    if plugin is None or attempts > (plugin.get_reruns_count(item) or 0):
        return False
    marker = item.get_closest_marker("flaky")

    def patterns(name: str) -> list[Any]:
        given = marker.kwargs.get(name) if marker else None
        given = given or item.config.getoption(name, None) or _ini(item.config, name)
        return list(given) if isinstance(given, list | tuple) else [given] if given else []

    def matches(name: str) -> list[bool]:
        return [
            any(
                pattern.__name__ in cause.raised
                if isinstance(pattern, type)
                else re.search(pattern, cause.text)
                for pattern in patterns(name)
            )
            for cause in causes
        ]

    # One rank's flaky error must not buy another rank's bug a second chance.
    if (patterns("only_rerun") and not all(matches("only_rerun"))) or any(matches("rerun_except")):
        return False
    if not plugin.get_reruns_condition(item):
        return False
    time.sleep(plugin.get_reruns_delay(item))
    return True


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except ValueError:
        return None  # Older versions of the plugin have no such key.
