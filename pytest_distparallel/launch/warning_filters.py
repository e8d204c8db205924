"""Carries the filters that were set in code, such as by a script that calls `pytest.main`."""

from __future__ import annotations

import contextlib
import pkgutil
import re
import warnings
from collections.abc import Sequence
from typing import Any


def current() -> list[tuple[Any, ...]]:
    return list(_categories_by_filter())


def adopt(theirs: Sequence[Sequence[Any]]) -> None:
    """Take another process's filters. Those that only this one has keep their precedence."""
    own, others = _categories_by_filter(), [tuple(each) for each in theirs]
    warnings.resetwarnings()
    for entry in [*(each for each in own if each not in others), *others]:
        action, message, name, module, line = entry
        # Nothing here can raise a warning whose class cannot be imported.
        with contextlib.suppress(Exception):
            category = own.get(entry) or pkgutil.resolve_name(name)
            warnings.filterwarnings(action, message, category, module, line, append=True)


def _categories_by_filter() -> dict[tuple[Any, ...], type[Warning]]:
    found = {}
    for action, message, categories, module, line in warnings.filters:
        for category in categories if isinstance(categories, tuple) else [categories]:
            name = f"{category.__module__}:{category.__qualname__}"
            found[action, _pattern(message), name, _pattern(module), line] = category
    return found


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    if isinstance(matcher, str):
        return rf"{re.escape(matcher)}\Z"
    return matcher.pattern if matcher else ""
