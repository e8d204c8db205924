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
        test = getattr(item, "obj", None) if "hypothesis" in sys.modules else None
        test = getattr(test, "__func__", test)
        if not getattr(test, "is_hypothesis_test", False) or not hasattr(test, "hypothesis"):
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            self._keep_in_step(test, patch)
            try:
                return (yield)
            except _Falsified as carrier:
                error = carrier.__cause__
        assert error is not None
        raise error

    def _keep_in_step(self, test: Any, patch: pytest.MonkeyPatch) -> None:
        import hypothesis
        from hypothesis import core

        # All of these would let timing or a stored example decide what one rank runs next.
        settings = test._hypothesis_internal_use_settings
        unchecked = [*settings.suppress_health_check, hypothesis.HealthCheck.too_slow]
        settings = hypothesis.settings(
            settings, database=None, deadline=None, suppress_health_check=unchecked
        )
        patch.setattr(test, "_hypothesis_internal_use_settings", settings)
        if core.global_force_seed is None:
            patch.setattr(core, "global_force_seed", self._seed)
        inner = _stop_at_first_failure(test.hypothesis.inner_test, core.global_force_seed)
        patch.setattr(test.hypothesis, "inner_test", inner)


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
