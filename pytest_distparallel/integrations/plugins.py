"""Which of the loaded plugins need a courier."""

from __future__ import annotations

import sys

import pytest

from pytest_distparallel.integrations import syrupy
from pytest_distparallel.integrations.allure import AllureSteps
from pytest_distparallel.integrations.bookkeepers import ALLURE
from pytest_distparallel.integrations.couriers import Courier
from pytest_distparallel.integrations.dependency import DependencyResults
from pytest_distparallel.integrations.syrupy import SyrupyAssertions


def couriers(config: pytest.Config) -> dict[str, Courier]:
    manager = config.pluginmanager
    needed = {
        AllureSteps: manager.has_plugin(ALLURE),
        DependencyResults: sys.modules.get("pytest_dependency") in manager.get_plugins(),
        SyrupyAssertions: syrupy.syrupy_session(config) is not None,
    }
    return {kind.__name__: kind(config) for kind, is_needed in needed.items() if is_needed}
