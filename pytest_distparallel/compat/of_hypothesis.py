"""Private names and patches of Hypothesis. Nothing here loads it: a test that uses it has."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

_CORE = "hypothesis.core"


def is_loaded() -> bool:
    return sys.modules.get(_CORE) is not None


@contextlib.contextmanager
def forced_seed(default: int) -> Iterator[object]:
    """Gives the seed in force, which is that of --hypothesis-seed if there is one."""
    __tracebackhide__ = True
    core: Any = sys.modules[_CORE]
    with pytest.MonkeyPatch.context() as patch:
        if core.global_force_seed is None:
            patch.setattr(core, "global_force_seed", default)
        yield core.global_force_seed


@contextlib.contextmanager
def changed_test(
    test: Any, change_settings: Callable[[Any], Any], wrap_body: Callable[[Any], Any]
) -> Iterator[None]:
    """Does nothing to a test that has no `@given`."""
    __tracebackhide__ = True
    test = getattr(test, "__func__", test)
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(getattr(test, "hypothesis", None), "inner_test"):
            settings = change_settings(test._hypothesis_internal_use_settings)
            patch.setattr(test, "_hypothesis_internal_use_settings", settings)
            patch.setattr(test.hypothesis, "inner_test", wrap_body(test.hypothesis.inner_test))
        yield
