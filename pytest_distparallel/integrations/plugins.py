"""Which of the loaded plugins need a courier, and which cannot work on ranks."""

from __future__ import annotations

import sys
from typing import Any

import pytest

from pytest_distparallel.compat import of_plugins, private_pytest
from pytest_distparallel.integrations.allure import AllureSteps
from pytest_distparallel.integrations.bookkeepers import ALLURE
from pytest_distparallel.integrations.couriers import Courier
from pytest_distparallel.integrations.dependency import DependencyResults
from pytest_distparallel.integrations.syrupy import SyrupyAssertions

_UNTIMED = (
    "pytest-benchmark cannot time a distributed test, as each rank would choose its own "
    "number of rounds: --benchmark-disable runs it once, untimed"
)


def couriers(config: pytest.Config) -> dict[str, Courier]:
    manager = config.pluginmanager
    needed = {
        AllureSteps: manager.has_plugin(ALLURE),
        DependencyResults: sys.modules.get("pytest_dependency") in manager.get_plugins(),
        SyrupyAssertions: of_plugins.syrupy_session(config) is not None,
    }
    return {kind.__name__: kind(config) for kind, is_needed in needed.items() if is_needed}


def refusal(config: pytest.Config, fixture: pytest.FixtureDef[Any]) -> str | None:
    if fixture.argname != "benchmark" or fixture.func.__module__ != "pytest_benchmark.plugin":
        return None
    return _UNTIMED if of_plugins.is_timing_benchmarks(config) else None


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
