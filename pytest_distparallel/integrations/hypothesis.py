"""Hypothesis: every rank draws the same examples, in step with the others."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest


class _Falsified(BaseException):
    """Carries a failure past Hypothesis, which would shrink and replay it on this rank alone."""


class SameExamples:
    """A pytest plugin for a rank."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        core: Any = sys.modules.get("hypothesis.core")
        if core is None:
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            # A forced seed also keeps Hypothesis from replaying the examples that it has stored.
            if core.global_force_seed is None:
                patch.setattr(core, "global_force_seed", self._seed)
            test: Any = getattr(item, "obj", None)
            test = getattr(test, "__func__", test)
            if hasattr(getattr(test, "hypothesis", None), "inner_test"):
                _ignore_timing(test, patch)
                inner = _stop_at_first_failure(test.hypothesis.inner_test, core.global_force_seed)
                patch.setattr(test.hypothesis, "inner_test", inner)
            try:
                return (yield)
            except _Falsified as carrier:
                error = carrier.__cause__
        assert error is not None
        raise error


def _ignore_timing(test: Any, patch: pytest.MonkeyPatch) -> None:
    """A rank that waits for its peers is not slow, and must not give up or retry on its own."""
    import hypothesis

    settings = test._hypothesis_internal_use_settings
    unchecked = [*settings.suppress_health_check, hypothesis.HealthCheck.too_slow]
    settings = hypothesis.settings(settings, deadline=None, suppress_health_check=unchecked)
    patch.setattr(test, "_hypothesis_internal_use_settings", settings)


def _stop_at_first_failure(inner: Callable[..., Any], seed: object) -> Callable[..., Any]:
    from hypothesis.errors import HypothesisException

    @functools.wraps(inner)
    def run_example(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            return inner(*arguments, **keywords)
        except HypothesisException:
            raise
        except (Exception, pytest.fail.Exception) as error:
            shown = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
            print(f"Falsifying example: {shown} (again with --hypothesis-seed={seed})")
            raise _Falsified from error

    return run_example
