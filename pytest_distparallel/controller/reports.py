"""Turns verdicts into the reports and warnings that pytest would have made, for every reporter."""

from __future__ import annotations

import builtins
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.controller.pool import SessionNews
from pytest_distparallel.controller.work import Attempt
from pytest_distparallel.integrations import expecttest
from pytest_distparallel.integrations.bookkeepers import Bookkeepers
from pytest_distparallel.outcomes import REPLACED_FIELD, WATCHED_FIELD, RunFacts
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.messages import PhaseResult, Warned
from pytest_distparallel.protocol.stacks import is_users
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.fate import FAILED, ISOLATED
from pytest_distparallel.verdict.judging import Verdict
from pytest_distparallel.verdict.records import warnings_of
from pytest_distparallel.wording import label_lines

_PASSED = Verdict("passed")
_PYTEST_OUTCOMES = {"xfailed": "skipped", "xpassed": "passed", "xpassed_strictly": "failed"}


class Replay:
    def __init__(
        self,
        item: pytest.Item,
        attempt: Attempt,
        facts: RunFacts,
        reruns: int,
        bookkeepers: Bookkeepers,
    ) -> None:
        self._bookkeepers = bookkeepers
        self._item, self.attempt, self._reruns = item, attempt, reruns
        self._facts = replace(facts, fault=attempt.verdict.fault)
        self._hook = item.ihook
        self._replaced: list[str] = []
        self._keywords = dict.fromkeys(item.keywords, 1)
        self._sections = _sections(attempt.output, "call")
        by_title: dict[str, str] = {}
        for record in attempt.records:
            for title, text in record.phases[-1].sections if record.phases else ():
                by_title[title] = by_title.get(title, "") + label_lines(record.rank, text)
        self._sections += by_title.items()
        self._properties = list(item.user_properties)
        for record in attempt.records:
            for name, value in record.finished.properties if record.finished else ():
                if (name, value) not in self._properties:
                    self._properties.append((name, value))

    def setup_and_call(self, replaced: Sequence[str]) -> None:
        attempt, verdict = self.attempt, self.attempt.verdict
        self._replaced += replaced
        self._sections += replacement_sections(replaced)
        self._log(self._phase("setup", verdict if verdict.when == "setup" else _PASSED))
        for model, subtest in attempt.subtests:
            self._log(self._subtest(model, subtest))
        if verdict.when != "setup" and not self._item.config.getoption("setuponly", False):
            call = self._phase("call", verdict if verdict.when == "call" else _PASSED)
            if verdict.outcome == "passed" and (proposed := expecttest.proposals(attempt.records)):
                setattr(call, expecttest.REPORT_FIELD, proposed)
            self._log(call)
        for warned in dict.fromkeys((*attempt.more_warnings, *warnings_of(attempt.records))):
            record_warning(self._hook, warned, self._item.nodeid)

    def teardown(
        self, errors: Sequence[Verdict], replaced: Sequence[str], output: Mapping[str, str]
    ) -> None:
        """The arguments tell of what happened outside the test's own run."""
        own = self.attempt.verdict
        verdict = own if own.when == "teardown" else _PASSED
        if errors:
            verdict = Verdict.of_teardown([verdict] * (verdict.outcome == "failed") + [*errors])
            if own.outcome != "failed":
                self._facts = replace(self._facts, fault=verdict.fault)
        self._sections += _sections(output, "teardown") + replacement_sections(replaced, "teardown")
        report = self._phase("teardown", verdict)
        if self.attempt.has_watched:
            setattr(report, WATCHED_FIELD, True)
        if reasons := [*self._replaced, *replaced]:
            setattr(report, REPLACED_FIELD, reasons)
        self._log(report)

    def rerun(self) -> None:
        report = self._phase(self.attempt.verdict.when, self.attempt.verdict)
        self._facts.attach_to(report)
        self._bookkeepers.tell(self._item, self._phase("setup", _PASSED))
        self._bookkeepers.tell(self._item, report)
        report.outcome = "rerun"  # type: ignore[assignment]
        self._hook.pytest_runtest_logreport(report=report)

    def _log(self, report: pytest.TestReport) -> None:
        self._facts.attach_to(report)
        if not hasattr(report, "context"):
            self._bookkeepers.tell(self._item, report)
        self._hook.pytest_runtest_logreport(report=report)

    def _phase(self, when: str, verdict: Verdict) -> pytest.TestReport:
        attempt = self.attempt
        results = [r for record in attempt.records for r in record.phases if r.when == when]
        duration = max((result.duration for result in results), default=0.0)
        if when == "setup":
            duration += attempt.start_up
        elif when == "call" and len(results) < len(attempt.records):
            duration = attempt.elapsed
        start = min((result.start for result in results), default=time.time() - duration)
        # Other plugins' additions come from a rank that shares the verdict, if there is one.
        alike = [result for result in results if result.outcome == verdict.outcome] or results
        extras = dict(alike[0].extras) if alike else {}
        if self._item.config.pluginmanager.has_plugin("rerunfailures"):
            extras["rerun"] = self._reruns
        with_output = when != "setup" or verdict.outcome != "passed"
        sections = self._sections * with_output
        return self._build(
            when, verdict, start=start, duration=duration, sections=sections, **extras
        )

    def _subtest(self, model: PhaseResult, verdict: Verdict) -> pytest.TestReport:
        extras = model.extras
        report = self._build("call", verdict, start=model.start, duration=model.duration, **extras)
        # Deserialising quotes each keyword's value a second time.
        report.context.kwargs.update(extras[private_pytest.SUBTEST_FIELD]["kwargs"])
        return report

    def _build(self, when: str, verdict: Verdict, /, **fields: Any) -> pytest.TestReport:
        fields |= {"keywords": self._keywords, "user_properties": self._properties}
        return _report(
            self._item, when, verdict, fields | {"stop": fields["start"] + fields["duration"]}
        )


def write_verdict(
    item: pytest.Item, report: pytest.TestReport, verdict: Verdict, keep_outcome: bool = False
) -> None:
    """The one route from a verdict to a report. `keep_outcome` if pytest has applied the marks."""
    report.longrepr = _longrepr(item, verdict)
    if keep_outcome:
        return
    report.outcome = _PYTEST_OUTCOMES.get(verdict.outcome, verdict.outcome)  # type: ignore[assignment]
    vars(report).pop("wasxfail", None)
    if verdict.outcome in ("xfailed", "xpassed"):
        report.wasxfail = verdict.xfail_reason


def add_users_lines(report: pytest.TestReport, raised: pytest.ExceptionInfo[BaseException]) -> None:
    """Under a verdict: where the test was, in the pytest process."""
    calls = raised.traceback.filter(lambda entry: is_users(str(entry.path)))
    lines = [f"{entry.path}:{entry.lineno + 1}: in {entry.name}" for entry in calls]
    longrepr: Any = report.longrepr
    longrepr.addsection(f"{raised.typename} in the pytest process", "\n".join(lines))


def _report(
    item: pytest.Item, when: str, verdict: Verdict, fields: dict[str, Any]
) -> pytest.TestReport:
    fields = fields | _blank(item) | {"when": when}
    fields.pop("$report_type", None)
    if private_pytest.SUBTEST_FIELD in fields:
        report = _deserialise(item, fields)
    else:
        report = pytest.TestReport(**fields)
    write_verdict(item, report, verdict)
    return report


def as_text(item: pytest.Item, verdict: Verdict) -> str:
    return _report(item, verdict.when, verdict, {"keywords": {}}).longreprtext


def _longrepr(item: pytest.Item, verdict: Verdict) -> Any:
    if not isinstance(verdict.longrepr, dict):
        return verdict.longrepr
    # pytest takes the serialised form apart as it reads it, and fails if parts are shared.
    fields = {"longrepr": _unshared(verdict.longrepr), "when": verdict.when, "keywords": {}}
    return _deserialise(item, _blank(item) | fields | {"$report_type": "TestReport"}).longrepr


def _blank(item: pytest.Item) -> dict[str, Any]:
    return {"nodeid": item.nodeid, "location": item.location, "outcome": "passed", "longrepr": None}


def _deserialise(item: pytest.Item, fields: dict[str, Any]) -> pytest.TestReport:
    report: pytest.TestReport = item.config.hook.pytest_report_from_serializable(
        config=item.config, data=fields
    )
    return report


def _unshared(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unshared(inner) for name, inner in value.items()}
    return type(value)(map(_unshared, value)) if isinstance(value, list | tuple) else value


def _sections(output: Mapping[str, str], when: str) -> list[tuple[str, str]]:
    streams = [stream for stream in ("stdout", "stderr") if stream in output]
    return [(f"Captured {stream} {when}", output[stream]) for stream in streams]


def replacement_sections(reasons: Sequence[str], when: str = "") -> list[tuple[str, str]]:
    # The rest go without saying.
    shown = "".join(f"{reason}\n" for reason in reasons if reason not in (FAILED, ISOLATED))
    # pytest shows a section of a teardown that passed only if its title has that word.
    return [(f"Ranks replaced{when and f' in {when}'}", shown)] if shown else []


def record_warnings(config: pytest.Config, nodeid: str, heard: Aftermath) -> None:
    for text in heard.notices:
        notify(config, text, nodeid)
    for warned in heard.warnings:
        record_warning(config.hook, warned, nodeid)


def report_at_the_end(
    session: pytest.Session, heard: Aftermath, ended_by: BaseException | None
) -> None:
    """For a run that was cut off, and has no report left to carry errors."""
    record_warnings(session.config, "", heard)
    for error in heard.errors:
        session.testsfailed += 1
        if isinstance(ended_by, pytest.exit.Exception) and ended_by.returncode == 0:
            ended_by.returncode = pytest.ExitCode.TESTS_FAILED
        session.shouldfail = "the ranks did not end cleanly; see the warnings"
        notify(session.config, as_text(session.items[0], error))


def amend_teardown(
    item: pytest.Item, report: pytest.TestReport, errors: Sequence[Verdict], replaced: Sequence[str]
) -> None:
    """For a test that ran in this process."""
    if replaced:
        report.sections += replacement_sections(replaced, "teardown")
        setattr(report, REPLACED_FIELD, list(replaced))
    if errors:
        own = [Verdict.failure(report.longreprtext)] if report.failed else []
        write_verdict(item, report, Verdict.of_teardown([*errors, *own]))


def notify(config: pytest.Config, text: str, nodeid: str = "") -> None:
    """A warning that no filter makes an error."""
    record_warning(config.hook, Warned("pytest", "PytestWarning", text, "distparallel", 0), nodeid)


def record_warning(hook: Any, warned: Warned, nodeid: str) -> None:
    # Importing the category's module here could initialise a driver, so make a look-alike.
    category = getattr(sys.modules.get(warned.module, builtins), warned.category, None)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category = type(warned.category, (Warning,), {"__module__": warned.module})
    message = warnings.WarningMessage(warned.text, category, warned.file, warned.line)
    hook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": nodeid, "location": None}
    )


class SessionState:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._recorded: set[m.JUnitRecord] = set()

    def hear(self, news: SessionNews) -> None:
        session = self._session
        if isinstance(news, m.StopRequest):
            session.shouldfail = session.shouldfail or news.should_fail or False
            session.shouldstop = session.shouldstop or news.should_stop or False
        elif news not in self._recorded:
            # Ranks that record the same count as one.
            self._recorded.add(news)
            if news.test is None:
                private_pytest.add_suite_property(session.config, news.name, news.value)
            elif item := next((i for i in session.items if i.nodeid == news.test), None):
                private_pytest.add_test_attribute(item, news.name, news.value)
