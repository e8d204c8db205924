"""Which of the loaded plugins need a courier, and which cannot work on ranks."""

from __future__ import annotations

import sys

import pytest

from pytest_distparallel.integrations.allure import AllureSteps
from pytest_distparallel.integrations.bookkeepers import ALLURE
from pytest_distparallel.integrations.couriers import Courier
from pytest_distparallel.integrations.dependency import DependencyResults
from pytest_distparallel.integrations.syrupy import SyrupyAssertions
from pytest_distparallel.internals import of_plugins, of_pytest


def couriers(config: pytest.Config) -> dict[str, Courier]:
    manager = config.pluginmanager
    needed = {
        AllureSteps: manager.has_plugin(ALLURE),
        DependencyResults: sys.modules.get("pytest_dependency") in manager.get_plugins(),
        SyrupyAssertions: of_plugins.syrupy_session(config) is not None,
    }
    return {kind.__name__: kind(config) for kind, is_needed in needed.items() if is_needed}


def refusal(item: pytest.Item) -> str | None:
    if of_plugins.is_timing_benchmarks(item.config) and any(
        fixture.func.__module__ == "pytest_benchmark.plugin"
        for fixture in of_pytest.fixture_definitions(item, "benchmark")
    ):
        return (
            "pytest-benchmark cannot time a distributed test, as each rank would choose its own "
            "number of rounds: --benchmark-disable runs it once, untimed"
        )
    return None
