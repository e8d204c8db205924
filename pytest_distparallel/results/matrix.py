"""Several reports side by side: suites against devices, as Markdown and as one HTML page."""

from __future__ import annotations

import html
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

from pytest_distparallel.results.ids import suite_of
from pytest_distparallel.results.report import Outcome, Report

ALL_SUITES = "all suites"
# A GitHub job summary holds 1 MiB.
_MARKDOWN_FAILURES = 50
_MARKDOWN_SUITES = 200

Counts = Counter[Outcome]


@dataclass(frozen=True)
class Column:
    name: str
    report: Report

    @property
    def warning(self) -> str:
        """What the counts alone would hide."""
        report = self.report
        if not report.complete:
            return f"stopped early, with exit status {report.exit_status}"
        if report.exit_status and not any(test.outcome.is_failure for test in report.tests):
            return f"no test failed, but pytest exited with status {report.exit_status}"
        if report.environment and report.environment.fallback:
            return f"fell back to {report.environment.device}: {report.environment.fallback}"
        return ""


def columns_of(reports: Mapping[Path, Report]) -> list[Column]:
    """Each column is named after its file, with the folder where file names repeat."""
    stems = Counter(path.stem for path in reports)
    return [
        Column(path.stem if stems[path.stem] == 1 else str(path), report)
        for path, report in reports.items()
    ]


def tally(columns: Sequence[Column]) -> list[tuple[str | None, list[Counts]]]:
    """Each suite's counts in each column, in the order run, and last the totals under None."""
    rows: dict[str, list[Counts]] = defaultdict(lambda: [Counter() for _ in columns])
    for index, column in enumerate(columns):
        for test in column.report.tests:
            rows[suite_of(test.id)][index][test.outcome] += 1
    totals = [Counter(test.outcome for test in column.report.tests) for column in columns]
    return [*rows.items(), (None, totals)]


def markdown(columns: Sequence[Column]) -> str:
    *suites, totals = tally(columns)
    heads = [f"{_text(column.name)}<br>{_text(column.report.setting)}" for column in columns]
    table = [["suite", *heads], ["---"] * (len(columns) + 1)]
    for suite, cells in [*suites[:_MARKDOWN_SUITES], totals]:
        table.append([_text(suite) if suite else f"**{ALL_SUITES}**", *map(_summary, cells)])
    lines = ["## Distributed test matrix", "", *(f"| {' | '.join(row)} |" for row in table)]
    if len(suites) > _MARKDOWN_SUITES:
        lines += ["", f"The HTML page has {len(suites) - _MARKDOWN_SUITES} more suites."]
    for column in columns:
        failures = [test for test in column.report.tests if test.outcome.is_failure]
        failures += [t for t in column.report.tests if t.where_it_hung and not t.outcome.is_failure]
        notes = [f"- ⚠️ {_text(column.warning)}"] if column.warning else []
        notes += [
            f"- **{test.outcome.label}** {_text(test.id[:300])}: {_text(test.message[:200])}"
            + (f"<br>{_text(test.where_it_hung[:400])}" if test.where_it_hung else "")
            for test in failures[:_MARKDOWN_FAILURES]
        ]
        if len(failures) > _MARKDOWN_FAILURES:
            notes.append(f"- and {len(failures) - _MARKDOWN_FAILURES} more, on the HTML page")
        if notes:
            lines += ["", f"### {_text(column.name)}", "", *notes]
    return "\n".join(lines) + "\n"


def page(columns: Sequence[Column]) -> str:
    files = resources.files(__package__)
    heads = "".join(
        f'<th scope="col">{html.escape(column.name)}'
        f"<small>{html.escape(column.report.setting)}</small>"
        f'<small class="warning">{html.escape(column.warning)}</small></th>'
        for column in columns
    )
    return Template((files / "matrix.html").read_text("utf-8")).substitute(
        style=(files / "matrix.css").read_text("utf-8"),
        script=(files / "matrix.js").read_text("utf-8"),
        heads=heads,
        rows="\n".join(_html_row(suite, cells) for suite, cells in tally(columns)),
        # With no "<" in it, nothing a test printed can end the script element.
        data=json.dumps(_page_data(columns), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _summary(counts: Counts) -> str:
    if not counts:
        return "not run"
    words = ", ".join(f"{counts[o]} {o.label}" for o in Outcome if o in counts)
    return f"{({'bad': '❌', 'good': '✅', 'none': '⚪'})[_health(counts)]} {words}"


def _health(counts: Counts) -> str:
    if any(outcome.is_failure for outcome in counts):
        return "bad"
    return "good" if Outcome.PASSED in counts else "none"


def _text(text: str) -> str:
    """Text that Markdown shows as it is, on one line, even in a table."""
    escaped = re.sub(r"[\\`*_\[\]|~#$!]", r"\\\g<0>", " ".join(text.split()))
    return html.escape(escaped, quote=False)


def _html_row(suite: str | None, cells: Sequence[Counts]) -> str:
    name = html.escape(suite or "")
    row = [f'<tr data-suite="{name}"><th scope="row">{name or ALL_SUITES}</th>']
    for index, counts in enumerate(cells):
        buttons = " ".join(
            f'<button class="tag {o.value}" data-outcome="{o.value}">{counts[o]} {o.label}</button>'
            for o in Outcome
            if o in counts
        )
        row.append(
            f'<td class="{_health(counts)}" data-column="{index}">{buttons or "not run"}</td>'
        )
    return "".join(row) + "</tr>"


def _page_data(columns: Sequence[Column]) -> dict[str, object]:
    texts = {"": 0}  # Messages repeat from test to test and device to device.
    tests: dict[str, list[object]] = defaultdict(lambda: [None] * len(columns))
    for index, column in enumerate(columns):
        for test in column.report.tests:
            tests[test.id][index] = [
                test.outcome.value,
                texts.setdefault(test.message, len(texts)),
                texts.setdefault(test.details, len(texts)),
                test.duration,
                test.world_size,
                test.fault.value if test.fault and not test.outcome.is_failure else None,
                texts.setdefault(test.where_it_hung, len(texts)),
            ]
    return {
        "columns": [column.name for column in columns],
        "outcomes": [outcome.value for outcome in Outcome],
        "failures": [outcome.value for outcome in Outcome if outcome.is_failure],
        "texts": list(texts),
        "tests": [[test_id, suite_of(test_id), results] for test_id, results in tests.items()],
    }
