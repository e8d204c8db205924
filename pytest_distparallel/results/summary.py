"""Says what the distributed tests really ran on, in the terminal and in JUnit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.outcomes import REPLACED_FIELD
from pytest_distparallel.wording import count, simulation_notice

if TYPE_CHECKING:
    from pytest_distparallel.outcomes import Environment


def announce(terminal: Any, environment: Environment) -> None:
    device = environment.device
    if environment.device_name.lower() not in ("", device):
        device += f" ({environment.device_name})"
    terminal.write_line(
        f"distparallel: device {device}, backend {environment.backend}, "
        f"world size {environment.world_size}{environment.layout}, "
        f"start method {environment.start_method}, torch {environment.torch_version}"
    )
    # Here, as every pytest run imports this module.
    from pytest_distparallel.compat import name_check

    if name_check.is_newer_than_tested("torch", environment.torch_version):
        newest = name_check.NEWEST_TESTED["torch"]
        terminal.write_line(
            f"distparallel: this torch is newer than any tested, of which {newest} is the newest",
            yellow=True,
        )
    if environment.simulated:
        terminal.write_line(f"distparallel: {simulation_notice(environment.device)}", yellow=True)
    if environment.spawn_reason:
        how = "are spawned" if environment.start_method == "spawn" else "come from fork servers"
        terminal.write_line(f"distparallel: ranks {how} because {environment.spawn_reason}")
    if environment.one_hash_order:
        terminal.write_line(f"distparallel: {environment.one_hash_order}", yellow=True)
    if environment.fallback:
        terminal.write_line(f"distparallel: fell back to CPU: {environment.fallback}", yellow=True)


def announce_checks(terminal: Any, level: str, variations: int) -> None:
    facts = [f"checks {level}"] * (level != "default")
    facts += [f"{count(variations, 'variation')} of each test"] * (variations > 0)
    if facts:
        terminal.write_line(f"distparallel: {', '.join(facts)}")


class Summary:
    """A pytest plugin for the main process, which under xdist learns only from reports."""

    def __init__(self, config: pytest.Config, simulated: str | None) -> None:
        """`simulated` names a simulated device that is loaded, for ordinary tests too."""
        self._config, self._simulated = config, simulated
        self._environment: Environment | None = None

    def pytest_sessionstart(self) -> None:
        if self._simulated:
            self._add_to_junit("simulated", "true")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._environment is not None or not hasattr(report, "distparallel"):
            return
        from pytest_distparallel.outcomes import RunFacts

        facts = RunFacts.of(report)
        assert facts is not None
        self._environment = environment = facts.environment
        for name in ("device", "backend", "world_size", "start_method", "torch_version"):
            self._add_to_junit(name, getattr(environment, name))
        for name in ("shared_devices", "nodes"):
            if value := getattr(environment, name):
                self._add_to_junit(name, value)
        if environment.simulated and not self._simulated:
            self._simulated = environment.device
            self._add_to_junit("simulated", "true")

    def _add_to_junit(self, name: str, value: object) -> None:
        private_pytest.add_suite_property(self._config, f"dist_{name}", value)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._environment and self._config.pluginmanager.has_plugin("dsession"):
            announce(terminalreporter, self._environment)
        elif self._simulated:
            # Beside the counts, which are all that many a reader of a log sees.
            notice = simulation_notice(self._simulated)
            terminalreporter.write_line(f"distparallel: {notice}", yellow=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if problem := getattr(node, "workeroutput", {}).get(USAGE_ERROR_KEY):
            raise pytest.UsageError(problem)


# How an xdist worker hands a usage error to the main process.
USAGE_ERROR_KEY = "distparallel_usage_error"


_TESTS_NAMED = 5


class Replacements:
    """A pytest plugin for the main process."""

    def __init__(self, config: pytest.Config) -> None:
        self._shown = None if config.get_verbosity() > 1 else _TESTS_NAMED
        self._tests: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for reason in getattr(report, REPLACED_FIELD, ()):
            self._tests.setdefault(reason, []).append(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._tests:
            terminalreporter.section("ranks replaced")
        for reason, tests in self._tests.items():
            terminalreporter.line(reason)
            for test in (shown := tests[: self._shown]):
                terminalreporter.line(f"  {test}")
            if rest := len(tests) - len(shown):
                terminalreporter.line(f"  and {count(rest, 'more test')}, which -vv lists")
