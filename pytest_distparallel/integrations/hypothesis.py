"""Hypothesis: every rank draws the same examples, in step with the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_distparallel.compat import of_hypothesis


class _Falsified(BaseException):
    """Carries a failure past Hypothesis, which would shrink and replay it on this rank alone."""


class SameExamples:
    """A pytest plugin for a rank."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not of_hypothesis.is_loaded():
            return (yield)
        # A forced seed also keeps Hypothesis from replaying the examples that it has stored.
        with of_hypothesis.forced_seed(self._seed) as seed:
            stop_early = functools.partial(_stop_at_first_failure, seed=seed)
            with of_hypothesis.changed_test(getattr(item, "obj", None), _untimed, stop_early):
                try:
                    return (yield)
                except _Falsified as carrier:
                    error = carrier.__cause__
        assert error is not None
        raise error


def _untimed(settings: Any) -> Any:
    """A rank that waits for its peers is not slow, and must not give up or retry on its own."""
    import hypothesis

    unchecked = [*settings.suppress_health_check, hypothesis.HealthCheck.too_slow]
    return hypothesis.settings(settings, deadline=None, suppress_health_check=unchecked)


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
