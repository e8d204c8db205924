"""A known-failures file under which a report's failures are expected."""

from __future__ import annotations

import re

from pytest_distparallel.results import limits
from pytest_distparallel.results.files import FileError
from pytest_distparallel.results.known_failures import TABLE, escape
from pytest_distparallel.results.report import Outcome, Report, Result

_HEADER = "# Written by `distparallel baseline`. Replace each reason with the cause you find.\n"


def baseline(report: Report, keep_known: bool = False) -> str:
    """With `keep_known`, the failures that were already expected get entries too."""
    entries = [
        _entry(test, report)
        for test in report.tests
        if is_markable(test)
        and (test.outcome.is_failure or (keep_known and test.outcome is Outcome.KNOWN_FAILURE))
    ]
    text = "\n".join([_HEADER, *entries])
    if len(text.encode()) > limits.KNOWN_FAILURES_BYTES:
        too_large = limits.too_large(limits.KNOWN_FAILURES_BYTES)
        raise FileError(
            f"a baseline of {len(entries):,} tests {too_large}. "
            "Write entries for whole files or folders instead."
        )
    return text


def is_markable(test: Result) -> bool:
    """False for a file that could not be collected, whose error no marker can excuse."""
    return "::" in test.id


def _entry(test: Result, report: Report) -> str:
    was_skipped = test.outcome is Outcome.KNOWN_FAILURE and not test.details and not test.fault
    # An expected hang that cannot be proved would cost the whole timeout in every run.
    skip = was_skipped or (test.has_hung and not test.is_deadlock)
    how = "" if test.outcome is Outcome.KNOWN_FAILURE else test.outcome.label
    fields = {
        "test": _quoted(escape(test.id)),
        "outcome": _quoted("skip" if skip else "fail"),
        "reason": _quoted(": ".join(filter(None, [how, test.message])) or test.outcome.label),
    }
    if report.environment is not None and test.world_size is not None:
        fields["device"] = _quoted(report.environment.device)
        fields["backend"] = _quoted(report.environment.backend)
        fields["world_size"] = str(test.world_size)
    return "".join([f"[[{TABLE}]]\n", *(f"{key} = {value}\n" for key, value in fields.items())])


def _quoted(text: str) -> str:
    text = text.encode("utf-8", "replace").decode()  # TOML cannot hold a lone surrogate.
    text = re.sub(r'["\\]', r"\\\g<0>", text)
    # A no-break space would be read back as a space.
    return '"' + re.sub(r"[\x00-\x1f\x7f\xa0]", lambda c: f"\\u{ord(c[0]):04x}", text) + '"'
