"""pytest-rerunfailures: its options and marker rerun the whole world, not one rank."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

import pytest


def should_rerun(
    item: pytest.Item, attempts: int, errors: Sequence[str], raised: Sequence[str]
) -> bool:
    """After a failed attempt, and its delay. `raised` names the exceptions' classes and bases."""
    plugin: Any = item.config.pluginmanager.get_plugin("rerunfailures")
    if plugin is None or attempts > (plugin.get_reruns_count(item) or 0):
        return False
    marker = item.get_closest_marker("flaky")

    def patterns(name: str) -> list[Any]:
        given = marker.kwargs.get(name) if marker else None
        given = given or item.config.getoption(name, None) or _ini(item.config, name)
        return list(given) if isinstance(given, list | tuple) else [given] if given else []

    def matches(pattern: Any) -> bool:
        if isinstance(pattern, type):
            return pattern.__name__ in raised
        return any(re.search(pattern, error) for error in errors)

    only = patterns("only_rerun")
    if (only and not any(map(matches, only))) or any(map(matches, patterns("rerun_except"))):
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
