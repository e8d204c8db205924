"""Finds a report for what ranks did outside any test."""

from __future__ import annotations

from collections.abc import Sequence

import pytest

from pytest_distparallel.controller.notices import notify, record_warning
from pytest_distparallel.controller.reports import as_text, longrepr_of, replacement_sections
from pytest_distparallel.outcomes import REPLACED_FIELD
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.judging import Verdict


def settle(config: pytest.Config, nodeid: str, heard: Aftermath) -> list[Verdict]:
    """Record the warnings, and return the errors."""
    for text in heard.notices:
        notify(config, text, nodeid)
    for warned in heard.warnings:
        record_warning(config.hook, warned, nodeid)
    return list(heard.errors)


def report_at_the_end(
    session: pytest.Session, heard: Aftermath, ended_by: BaseException | None
) -> None:
    """For a run that was cut off, and has no report left to carry errors."""
    for error in settle(session.config, "", heard):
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
        verdict = Verdict.of_teardown([*errors, *own])
        report.outcome, report.longrepr = "failed", longrepr_of(item, verdict)
        vars(report).pop("wasxfail", None)
