"""Turns a verdict into the reports that pytest would have made, so every reporter just works."""

from __future__ import annotations

import builtins
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import pytest

from pytest_distparallel.integrations import snapshots
from pytest_distparallel.outcomes import RunFacts
from pytest_distparallel.verdict.judging import Verdict
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.wording import label_lines
from pytest_distparallel.wire.messages import PhaseResult, Warned

_PASSED = Verdict("passed")
_PYTEST_OUTCOMES = {"xfailed": "skipped", "xpassed": "passed", "xpassed_strictly": "failed"}


@dataclass(frozen=True)
class Attempt:
    """One run of a test on a world."""

    verdict: Verdict
    records: Sequence[RankRecord] = ()
    subtests: Sequence[tuple[PhaseResult, Verdict]] = ()
    output: Mapping[str, str] = field(default_factory=dict)
    start_up: float = 0
    elapsed: float = 0


class Replay:
    def __init__(self, item: pytest.Item, attempt: Attempt, facts: RunFacts, reruns: int) -> None:
        self._item, self._attempt, self._reruns = item, attempt, reruns
        self._facts = replace(facts, fault=attempt.verdict.fault)
        self._hook = item.ihook
        self._keywords = dict.fromkeys(item.keywords, 1)
        self._sections = _sections(attempt.output, "call")
        by_title: dict[str, str] = {}
        for record in attempt.records:
            for title, text in record.phases[-1].sections if record.phases else ():
                by_title[title] = by_title.get(title, "") + label_lines(record.rank, text)
            if record.finished and record.finished.spoiled:
                by_title["Ranks replaced"] = label_lines(record.rank, record.finished.spoiled)
        self._sections += by_title.items()
        self._properties = list(item.user_properties)
        for record in attempt.records:
            for name, value in record.finished.properties if record.finished else ():
                if (name, value) not in self._properties:
                    self._properties.append((name, value))

    def setup_and_call(self) -> None:
        attempt, verdict = self._attempt, self._attempt.verdict
        self._log(self._phase("setup", verdict if verdict.when == "setup" else _PASSED))
        for model, subtest in attempt.subtests:
            self._log(self._subtest(model, subtest))
        if verdict.when != "setup" and not self._item.config.getoption("setuponly", False):
            call = self._phase("call", verdict if verdict.when == "call" else _PASSED)
            if verdict.outcome == "passed" and (proposed := self._snapshots()):
                setattr(call, snapshots.REPORT_FIELD, proposed)
            self._log(call)
        finished = (record.finished for record in attempt.records if record.finished)
        for warned in dict.fromkeys(warned for each in finished for warned in each.warnings):
            record_warning(self._hook, warned, self._item.nodeid)

    def teardown(self, problem: Verdict | None, output: Mapping[str, str]) -> None:
        """`problem` and `output` come from fixtures that ended outside the test's own ranks."""
        own = self._attempt.verdict
        self._sections += _sections(output, "teardown")
        if problem is not None and own.fault is None:
            self._facts = replace(self._facts, fault=problem.fault)
        self._log(self._phase("teardown", own if own.when == "teardown" else problem or _PASSED))

    def rerun(self) -> None:
        report = self._phase(self._attempt.verdict.when, self._attempt.verdict)
        report.outcome = "rerun"  # type: ignore[assignment]
        self._log(report)

    def _snapshots(self) -> list[tuple[Any, ...]]:
        finished = (record.finished for record in self._attempt.records if record.finished)
        return [astuple(snapshot) for each in finished for snapshot in each.snapshots]

    def _log(self, report: pytest.TestReport) -> None:
        self._facts.attach_to(report)
        self._hook.pytest_runtest_logreport(report=report)

    def _phase(self, when: str, verdict: Verdict) -> pytest.TestReport:
        attempt = self._attempt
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
        report.context.kwargs.update(extras["_subtest.context"]["kwargs"])
        return report

    def _build(self, when: str, verdict: Verdict, **fields: Any) -> pytest.TestReport:
        fields |= {"keywords": self._keywords, "user_properties": self._properties}
        return _report(
            self._item, when, verdict, fields | {"stop": fields["start"] + fields["duration"]}
        )


def _report(
    item: pytest.Item, when: str, verdict: Verdict, fields: dict[str, Any]
) -> pytest.TestReport:
    fields = fields | {
        "nodeid": item.nodeid,
        "location": item.location,
        "outcome": _PYTEST_OUTCOMES.get(verdict.outcome, verdict.outcome),
        # pytest takes the serialised form apart as it reads it, and fails if parts are shared.
        "longrepr": _unshared(verdict.longrepr),
        "when": when,
    }
    if verdict.outcome in ("xfailed", "xpassed"):
        fields["wasxfail"] = verdict.xfail_reason
    fields.pop("$report_type", None)
    if "_subtest.context" not in fields:
        if not isinstance(verdict.longrepr, dict):
            return pytest.TestReport(**fields)
        fields["$report_type"] = "TestReport"
    report: pytest.TestReport = item.config.hook.pytest_report_from_serializable(
        config=item.config, data=fields
    )
    return report


def as_text(item: pytest.Item, verdict: Verdict) -> str:
    return _report(item, verdict.when, verdict, {"keywords": {}}).longreprtext


def longrepr_of(item: pytest.Item, verdict: Verdict) -> Any:
    return _report(item, verdict.when, verdict, {"keywords": {}}).longrepr


def _unshared(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unshared(inner) for name, inner in value.items()}
    return type(value)(map(_unshared, value)) if isinstance(value, list | tuple) else value


def _sections(output: Mapping[str, str], when: str) -> list[tuple[str, str]]:
    streams = [stream for stream in ("stdout", "stderr") if stream in output]
    return [(f"Captured {stream} {when}", output[stream]) for stream in streams]


def record_warning(hook: Any, warned: Warned, nodeid: str) -> None:
    # Importing the category's module here could initialise a driver, so make a look-alike.
    category = getattr(sys.modules.get(warned.module, builtins), warned.category, None)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category = type(warned.category, (Warning,), {"__module__": warned.module})
    message = warnings.WarningMessage(warned.text, category, warned.file, warned.line)
    hook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": nodeid, "location": None}
    )
