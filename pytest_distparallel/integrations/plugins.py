"""Which of the loaded plugins need a courier, and which need one test at a time."""

from __future__ import annotations

import sys

import pytest

from pytest_distparallel.compat.private_pytest import PYTESTS_PACKAGES
from pytest_distparallel.integrations import syrupy
from pytest_distparallel.integrations.allure import AllureSteps
from pytest_distparallel.integrations.bookkeepers import ALLURE
from pytest_distparallel.integrations.couriers import Courier
from pytest_distparallel.integrations.dependency import DependencyResults
from pytest_distparallel.integrations.syrupy import SyrupyAssertions
from pytest_distparallel.integrations.timeout import has_session_timeout

# The pytest process calls these from the end of one test to the start of the next.
_BETWEEN_TESTS = (
    "pytest_runtest_logreport",
    "pytest_report_teststatus",
    "pytest_report_from_serializable",
    "pytest_warning_recorded",
    "pytest_runtest_logfinish",
    "pytest_runtest_protocol",
    "pytest_runtest_logstart",
)
# After a pass, the hooks of these packages only take note.
_PASSIVE = {
    *PYTESTS_PACKAGES,
    "pytest_distparallel",
    "pytest_github_actions_annotate_failures",
    "pytest_html",
    "pytest_instafail",
    "pytest_jsonreport",
    "pytest_reportlog",
    "pytest_rerunfailures",
    "pytest_subtests",
    "pytest_sugar",
    "pytest_timeout",
    "syrupy",
    "teamcity",
}


def act_between_tests(config: pytest.Config) -> bool:
    """Whether a hook might stop the run, choose or mark the next test, or change what it finds."""
    if config.pluginmanager.has_plugin("timeout") and has_session_timeout(config):
        return True
    hooks = config.hook
    between = [each for name in _BETWEEN_TESTS for each in getattr(hooks, name).get_hookimpls()]
    loops = hooks.pytest_runtestloop.get_hookimpls()
    between += [each for each in loops if not (each.wrapper or each.hookwrapper)]
    modules = (getattr(each.function, "__module__", None) or "" for each in between)
    return any(module.partition(".")[0] not in _PASSIVE for module in modules)


def couriers(config: pytest.Config) -> dict[str, Courier]:
    manager = config.pluginmanager
    needed = {
        AllureSteps: manager.has_plugin(ALLURE),
        DependencyResults: sys.modules.get("pytest_dependency") in manager.get_plugins(),
        SyrupyAssertions: syrupy.syrupy_session(config) is not None,
    }
    return {kind.__name__: kind(config) for kind, is_needed in needed.items() if is_needed}
