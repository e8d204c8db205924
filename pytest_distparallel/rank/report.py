"""Turns what pytest reports on a rank into messages for the controller."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.comms.ledger import Ledger
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.private_pytest import divert_records
from pytest_distparallel.outcomes import UNSUPPORTED_PREFIX
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.codec import exact_or_text, text_of, with_text_for_the_rest
from pytest_distparallel.protocol.messages import (
    OUTPUT_LIMIT,
    Expectation,
    PhaseOutcome,
    PhaseResult,
    Raised,
    Warned,
)
from pytest_distparallel.rank.errors import assertion_behind, leaves
from pytest_distparallel.rank.interrupts import CutShort
from pytest_distparallel.rank.link import Link
from pytest_distparallel.sim.loading import loaded_type
from pytest_distparallel.sim.reporting import note_if_unused, skip_if_refused

# The controller fills these in itself.
_STANDARD_FIELDS = frozenset(
    [
        *private_pytest.PRIVATE_REPORT_FIELDS,
        "nodeid",
        "location",
        "keywords",
        "outcome",
        "longrepr",
        "when",
        "user_properties",
        "sections",
        "duration",
        "start",
        "stop",
        "wasxfail",
    ]
)


_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)
# The controller reruns whole worlds, and a rank measures its own coverage.
_CONTROLLER_PLUGINS = ("rerunfailures", *private_pytest.COVERAGE_PLUGINS)


def leave_reporting_to_controller(config: pytest.Config, basetemp: Path) -> None:
    manager = config.pluginmanager
    for name in _CONTROLLER_PLUGINS:
        if manager.has_plugin(name):
            manager.unregister(name=name)
    private_pytest.remove_hooks(config, lambda hook, _: hook in _REPORTING_HOOKS)
    private_pytest.redirect_terminal(config, sys.stdout)
    if factory := private_pytest.temp_path_factory(config):
        basetemp.parent.mkdir(parents=True, exist_ok=True)
        private_pytest.move_basetemp(factory, basetemp)


class Reporter:
    """A pytest plugin: the only one on a rank that hears of reports and warnings.

    Before Python 3.11 it cannot hear of a unittest failure whose `tearDown` waits for a rank that
    has failed as expected.
    """

    def __init__(self, config: pytest.Config, link: Link, ledger: Ledger) -> None:
        self._config, self._link, self._ledger = config, link, ledger
        self.begin()

    def begin(self) -> None:
        self.passed: list[PhaseResult] = []
        self.warnings: dict[Warned, None] = {}
        self.properties: list[tuple[str, Any]] = []
        self.failed = self.skipped = self.unsupported = False
        self._raised: list[str] = []
        self._awaited: list[Operation] = []
        self._is_secondary = self._has_told_expectation = False
        self._is_imperative = self._is_unexpected_success = False

    def tell_expectation(self, item: pytest.Item) -> None:
        """Ahead of a crash or a hang, since a marker's condition may depend on the rank."""
        if self._has_told_expectation or not (marks := list(item.iter_markers("xfail"))):
            return
        # pytest reports a condition that cannot be evaluated.
        with contextlib.suppress(Exception, pytest.fail.Exception):
            if found := private_pytest.expected_failure(item, marks):
                self._link.send(Expectation(found.reason, found.strict, found.raises))
                self._has_told_expectation = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        self._link.end_if_child(call.excinfo and call.excinfo.value)
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._link.send(Raised())
            # The controller has broken this rank's waits off, and the cause has had its prompt.
            if self._ledger.refuses_calls:
                private_pytest.stop_post_mortems(self._config)
        report = yield
        # Read afterwards: pytest's unittest support fills it in only now.
        self._note_exception(call)
        return report

    def _note_exception(self, call: pytest.CallInfo[None]) -> None:
        excinfo = call.excinfo
        self._raised = [kind.__name__ for kind in excinfo.type.__mro__] if excinfo else []
        self._is_imperative = bool(excinfo and excinfo.errisinstance(pytest.xfail.Exception))
        self._is_unexpected_success = bool(
            excinfo and private_pytest.is_unexpected_success(excinfo)
        )
        errors = leaves(excinfo.value) if excinfo else []
        awaited = [[] if assertion_behind(e) else self._ledger.awaited_in(e) for e in errors]
        self._awaited = [call for calls in awaited for call in calls] if all(awaited) else []
        self._is_secondary = bool(errors) and all(
            calls or (isinstance(error, CutShort) and not assertion_behind(error))
            for error, calls in zip(errors, awaited, strict=True)
        )

    def report_call(self, item: pytest.Item, call: pytest.CallInfo[Any]) -> None:
        """Report a call that was made outside pytest's protocol."""
        report = pytest.TestReport.from_item_and_call(item, call)
        if (
            call.when == "call"
            and call.excinfo
            and isinstance(call.excinfo.value, pytest.xfail.Exception)
        ):
            report.outcome, report.wasxfail = "skipped", call.excinfo.value.msg or ""
        if loaded_type():
            skip_if_refused(item, call, report)
            note_if_unused(report)
        self._note_exception(call)
        self.pytest_runtest_logreport(report)
        if report.failed:
            item.ihook.pytest_exception_interact(node=item, call=call, report=report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = self._translate(report)
        if report.when == "teardown":
            self.properties = [_property(each) for each in report.user_properties]
        if result.outcome == "passed":
            self.passed.append(result)
            return
        self.failed |= result.outcome in ("failed", "xfailed") and result.subtest is None
        self.skipped |= result.outcome == "skipped" and result.subtest is None
        self.unsupported |= result.outcome == "skipped" and UNSUPPORTED_PREFIX in result.longrepr[2]
        # At once, with what came before it: the rank may never get further.
        for earlier in (*self.passed, result):
            self._link.send(earlier)
        self.passed = []

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        # The controller has had its own copy of those from start-up.
        if when == "runtest":
            category, text = warning_message.category, text_of(warning_message.message)
            place = warning_message.filename, warning_message.lineno
            self.warnings[Warned(category.__module__, category.__name__, text, *place)] = None

    def _translate(self, report: pytest.TestReport) -> PhaseResult:
        fields, subtest = vars(report), None
        if report.longrepr is not None or hasattr(report, "context"):
            fields = self._config.hook.pytest_report_to_serializable(
                config=self._config, report=report
            )
            subtest = report.head_line if private_pytest.SUBTEST_FIELD in fields else None
        outcome, longrepr = _outcome_of(report), fields["longrepr"]
        if outcome == "failed" and self._is_unexpected_success:
            outcome = "xpassed_strictly"
        if outcome == "skipped" and not isinstance(longrepr, tuple):
            # A plugin has turned a failure into a skip, and left its traceback.
            file, line, _ = report.location
            longrepr = file, (line or 0) + 1, report.longreprtext.strip().rpartition("\n")[2]
        return PhaseResult(
            report.when or "call",
            outcome,
            report.start,
            report.duration,
            longrepr,
            getattr(report, "wasxfail", ""),
            self._raised,
            {n: with_text_for_the_rest(v) for n, v in fields.items() if n not in _STANDARD_FIELDS},
            subtest,
            [(text_of(title), _cut(text_of(text))) for title, text in report.sections if text],
            self._awaited,
            self._ledger.tally() if outcome in ("failed", "xfailed") else None,
            self._is_secondary,
            self._is_imperative,
        )


def plain_times(passed: Sequence[PhaseResult]) -> list[tuple[str, float, float]]:
    """All that these results say, in a form that is quick to send. Empty if they say more."""
    if any(r.longrepr or r.extras or r.sections or r.subtest is not None for r in passed):
        return []
    return [(result.when, result.start, result.duration) for result in passed]


def _property(entry: Any) -> tuple[str, Any]:
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    return (text_of(entry[0]), exact_or_text(entry[1])) if is_pair else (text_of(entry), None)


def _outcome_of(report: pytest.TestReport) -> PhaseOutcome:
    if hasattr(report, "wasxfail"):
        return "xpassed" if report.passed else "xfailed"
    # pytest marks a strict unexpected pass only by this text.
    if report.failed and isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS"):
        return "xpassed_strictly"
    return "passed" if report.passed else "skipped" if report.skipped else "failed"


def _cut(text: str) -> str:
    if len(text) <= OUTPUT_LIMIT:
        return text
    half, excess = OUTPUT_LIMIT // 2, len(text) - OUTPUT_LIMIT
    return f"{text[:half]}\n... {excess:,} characters cut ...\n{text[-half:]}"


class SessionState:
    def __init__(self, session: pytest.Session, link: Link) -> None:
        self._session, self._link = session, link
        self._told = m.StopRequest(None, None)
        divert_records(session.config, self._record)

    def _record(self, test: str | None, name: object, value: object) -> None:
        self._link.send(m.JUnitRecord(test, text_of(name), text_of(value)))

    def tell_changes(self) -> None:
        session = self._session
        reasons = (
            text_of(why) if why else None for why in (session.shouldfail, session.shouldstop)
        )
        if (request := m.StopRequest(*reasons)) != self._told:
            self._told = request
            self._link.send(request)
