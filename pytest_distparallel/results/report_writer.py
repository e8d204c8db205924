"""Turning pytest's reports into the JSON report."""

from __future__ import annotations

import platform
import re
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import pytest

from pytest_distparallel.outcomes import (
    KNOWN_FAILURE_PREFIX,
    UNSUPPORTED_PREFIX,
    Environment,
    Fault,
    RunFacts,
    WrongResult,
)
from pytest_distparallel.results.files import FileError, check_writable
from pytest_distparallel.results.ids import stable_id
from pytest_distparallel.results.report import Outcome, Report, Result, save

_ID = "distparallel_id"
_MESSAGE_LIMIT = 500
_DETAILS_LIMIT = 8000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
# Of a test's phases, or of a test that ran twice, the later in this list decides.
_PRECEDENCE = (Outcome.PASSED, Outcome.SKIPPED, Outcome.UNSUPPORTED, Outcome.KNOWN_FAILURE)


class Recorder:
    """Only xdist's workers have the items, so they label each report for the main process."""

    def __init__(self, config: pytest.Config, path: Path, simulated: bool) -> None:
        self._simulated = simulated
        self._path = path.absolute()  # A test may change directory.
        self._writes = not hasattr(config, "workerinput") and not config.option.collectonly
        self._started = time.time()
        self._running: pytest.Item | None = None
        self._environment: Environment | None = None
        self._phases: dict[tuple[str, object], list[Result]] = {}
        self._results: dict[str, Result] = {}
        self._footer = ""
        try:
            check_writable(self._path)
        except FileError as error:
            raise pytest.UsageError(f"--dist-report: {error}") from None

    @pytest.hookimpl(optionalhook=True)
    def pytest_distparallel_planned(self, environment: Environment) -> None:
        self._environment = environment

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        vars(report)[_ID] = stable_id(collector)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._finish([_phase(report, None)])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._running = item
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._running is not None:
            vars(report)[_ID] = stable_id(self._running)
        if not self._writes:
            return
        facts = RunFacts.of(report)
        if facts is not None:
            self._environment = facts.environment
        key = (report.nodeid, getattr(report, "node", None))
        if report.when == "setup":
            self._phases[key] = []  # Drops an attempt that is being rerun.
        is_subtest = hasattr(report, "context")
        if report.outcome == "rerun" or (is_subtest and not report.failed):
            return
        phase = _phase(report, facts)
        # A subtest's time is part of its test's.
        self._phases.setdefault(key, []).append(replace(phase, duration=0) if is_subtest else phase)
        if report.when not in ("setup", "call"):
            self._finish(self._phases.pop(key))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._writes:
            return
        for phases in self._phases.values():
            # An interrupted test has no result, unless it had already failed.
            if any(phase.outcome.is_failure for phase in phases):
                self._finish(phases)
        stopped = session.shouldfail or session.shouldstop
        report = Report(
            environment=self._environment,
            tests=tuple(self._results.values()),
            complete=session.exitstatus in _FINISHED and not stopped,
            exit_status=int(session.exitstatus),
            started=datetime.fromtimestamp(int(self._started), timezone.utc).isoformat(),
            duration=round(max(time.time() - self._started, 0), 3),
            simulated=self._simulated or bool(self._environment and self._environment.simulated),
            software={
                "platform": f"{platform.system()} {platform.machine()}",
                "python": platform.python_version(),
                "pytest": pytest.__version__,
                "pytest-distparallel": metadata.version("pytest-distparallel"),
            },
        )
        try:
            save(report, self._path)
            self._footer = f"distributed report: {self._path}" if self._path.is_file() else ""
        except FileError as error:
            self._footer = f"ERROR: --dist-report: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._footer:
            terminalreporter.write_sep("-", self._footer)

    def _finish(self, phases: Sequence[Result]) -> None:
        result = _decisive(phases)
        earlier = self._results.get(result.id)
        self._results[result.id] = _decisive([earlier, result]) if earlier else result


def _decisive(phases: Sequence[Result]) -> Result:
    """The first failure, or else the phase that says most, with the time of them all."""
    failures = [phase for phase in phases if phase.outcome.is_failure]
    result = failures[0] if failures else max(phases, key=lambda p: _PRECEDENCE.index(p.outcome))
    return replace(result, duration=round(sum(phase.duration for phase in phases), 4))


def _phase(report: pytest.TestReport | pytest.CollectReport, facts: RunFacts | None) -> Result:
    fault = facts.fault if facts else None
    outcome, message, details = Outcome.PASSED, "", ""
    if report.failed:
        fault = fault or Fault.FAILED
        outcome, message, details = Outcome(fault.value), _headline(report), report.longreprtext
    elif report.skipped and hasattr(report, "wasxfail"):
        outcome, details = Outcome.KNOWN_FAILURE, report.longreprtext
        message = report.wasxfail.removeprefix(KNOWN_FAILURE_PREFIX)
    elif report.skipped:
        outcome, message = _skip(report)
        details = message if "\n" in message or len(message) > _MESSAGE_LIMIT else ""
    return Result(
        id=getattr(report, _ID, report.nodeid),
        outcome=outcome,
        duration=max(getattr(report, "duration", 0.0), 0.0),
        world_size=facts.world_size if facts else None,
        fault=None if outcome is Outcome.PASSED else fault,
        message=_shorten(message.strip().partition("\n")[0], _MESSAGE_LIMIT),
        details=_shorten(details, _DETAILS_LIMIT),
    )


def _skip(report: pytest.TestReport | pytest.CollectReport) -> tuple[Outcome, str]:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    reason = text.removeprefix("Skipped: ")
    if reason.startswith(KNOWN_FAILURE_PREFIX):
        return Outcome.KNOWN_FAILURE, reason.removeprefix(KNOWN_FAILURE_PREFIX)
    if UNSUPPORTED_PREFIX in reason:
        return Outcome.UNSUPPORTED, reason.replace(UNSUPPORTED_PREFIX, "")
    return Outcome.SKIPPED, reason


def _headline(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        # The outcome says it already.
        return crash.message.replace(f"{WrongResult.__module__}.{WrongResult.__name__}: ", "", 1)
    errors = re.findall(r"^E +(.+)", _COLOUR.sub("", report.longreprtext), re.MULTILINE)
    return errors[-1] if errors else report.longreprtext


def _shorten(text: str, limit: int) -> str:
    text = _COLOUR.sub("", text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
