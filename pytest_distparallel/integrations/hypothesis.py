"""Hypothesis: every rank draws the same examples, in step with the others."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from pytest_distparallel.compat.patches import Patch, Where

_EXAMPLES = Patch(
    Where.LIBRARIES,
    "Hypothesis's seed, and a test's settings and body",
    "All ranks draw the same examples, and none shrinks alone",
)


class _Falsified(BaseException):
    """Carries a failure past Hypothesis, which would shrink and replay it on this rank alone."""


class SameExamples:
    """A pytest plugin for a rank."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not is_loaded():
            return (yield)
        # A forced seed also keeps Hypothesis from replaying the examples that it has stored.
        with forced_seed(self._seed) as seed:
            stop_early = functools.partial(_stop_at_first_failure, seed=seed)
            with changed_test(getattr(item, "obj", None), _untimed, stop_early):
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


_CORE = "hypothesis.core"


def is_loaded() -> bool:
    return sys.modules.get(_CORE) is not None


@contextlib.contextmanager
def forced_seed(default: int) -> Iterator[object]:
    """Gives the seed in force, which is that of --hypothesis-seed if there is one."""
    __tracebackhide__ = True
    core: Any = sys.modules[_CORE]
    with contextlib.ExitStack() as patches:
        if core.global_force_seed is None:
            patches.enter_context(_EXAMPLES.set(core, "global_force_seed", default))
        yield core.global_force_seed


@contextlib.contextmanager
def changed_test(
    test: Any, change_settings: Callable[[Any], Any], wrap_body: Callable[[Any], Any]
) -> Iterator[None]:
    """Does nothing to a test that has no `@given`."""
    __tracebackhide__ = True
    test = getattr(test, "__func__", test)
    with contextlib.ExitStack() as patches:
        if hasattr(getattr(test, "hypothesis", None), "inner_test"):
            settings = change_settings(test._hypothesis_internal_use_settings)
            patches.enter_context(
                _EXAMPLES.set(test, "_hypothesis_internal_use_settings", settings)
            )
            patches.enter_context(
                _EXAMPLES.set(test.hypothesis, "inner_test", wrap_body(test.hypothesis.inner_test))
            )
        yield
