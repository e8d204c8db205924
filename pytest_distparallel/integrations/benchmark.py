"""pytest-benchmark, which cannot time a distributed test."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest


def is_timing_benchmarks(config: pytest.Config) -> bool:
    session = getattr(config, "_benchmarksession", None)
    return session is not None and not (session.disabled or session.skip)


_UNTIMED = (
    "pytest-benchmark cannot time a distributed test, as each rank would choose its own "
    "number of rounds: --benchmark-disable runs it once, untimed"
)


def refusal(config: pytest.Config, fixture: pytest.FixtureDef[Any]) -> str | None:
    if fixture.argname != "benchmark" or fixture.func.__module__ != "pytest_benchmark.plugin":
        return None
    return _UNTIMED if is_timing_benchmarks(config) else None


def refusal_of_test(item: pytest.Item) -> str | None:
    """Before any rank is started for it."""
    fixtures = private_pytest.fixture_definitions(item, "benchmark")
    return refusal(item.config, fixtures[-1]) if fixtures else None


class LateRefusals:
    """A pytest plugin on a rank, for a fixture that is overridden, or asked for as a test runs."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> None:
        if reason := refusal(request.config, fixturedef):
            pytest.fail(reason, pytrace=False)
