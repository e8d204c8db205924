"""The matrix page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from report_samples import DATA, MARKUP, result, write_report

from pytest_distparallel.command import main

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

# Appended to the page: uses it as a reader would, and leaves what it saw in the document.
HANG = f"deadlock: no rank can proceed\n  rank 0  waits in {MARKUP}   t.py:3\n\nstack"
VISIT = """<script>
const seen = {};
const one = (selector) => document.querySelector(selector);
const texts = (selector) => [...document.querySelectorAll(selector)].map((n) => n.innerText);
const look = (step) => { seen[step] = texts("article h3").map((id) => id.split("::")[1]); };
const enter = (selector, value) => {
  one(selector).value = value;
  one(selector).dispatchEvent(new Event("input", { bubbles: true }));
};
look("opened");
seen.table = [...one("#matrix").rows].map((row) => [...row.cells].map((cell) => cell.innerText));
enter("#search", "SigSegv");
look("by message");
enter("#search", "test_wrong");
seen.closed = one("article").innerText;
one("summary").click();
seen.expanded = one("article").innerText;
enter("#search", "test_markup");
seen.place = one("article .place").innerText;
seen.markup = one("article .result").textContent;
one('tr[data-suite="collectives"] td[data-column="0"] .known_failure').click();
seen.known = texts("article .result");
one('tr[data-suite=""] td[data-column="1"] .passed').click();
look("first page");
one("#more").click();
look("second page");
seen.more = !one("#more").hidden;
enter("#search", "no such test");
seen.count = one("#count").innerText;
seen.foreign = [document.images.length, performance.getEntriesByType("resource").length];
const out = document.body.appendChild(document.createElement("output"));
out.textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    results = [result(f"suites/models/t.py::test[{n}]", "passed") for n in range(250)]
    results.append(result('<img src="x">/t.py::test_markup', "hung", MARKUP, details=HANG))
    other = write_report(folder / "<img src=y>.json", results)
    page = folder / "matrix.html"
    assert main(["matrix", str(DATA / "report_v1.json"), other, "--html", str(page)]) == 0
    page.write_text(page.read_text("utf-8").replace("</body>", VISIT + "</body>"), "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder}/p"]
    document = subprocess.run(
        [*command, page.as_uri()], capture_output=True, encoding="utf-8", check=True, timeout=120
    ).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", document)[1]))


def test_the_table_sets_suites_against_reports(seen):
    assert ["pipeline", "1 crashed 1 hung 1 skipped", "not run"] in seen["table"]
    assert ["models", "not run", "250 passed"] in seen["table"]


def test_a_hang_shows_where_the_ranks_were(seen):
    assert seen["place"] == f"rank 0 waits in {' '.join(MARKUP.split())} t.py:3"


def test_it_opens_on_the_failures(seen):
    failures = ["test_wrong[float16]", "test_crashed", "test_hung", "test_failed", "test_markup"]
    assert seen["opened"] == failures


def test_the_filter_searches_messages(seen):
    assert seen["by message"] == ["test_crashed"]
    assert seen["count"] == "0 of 259 tests match."


def test_a_failure_shows_its_message_and_opens_to_the_rest(seen):
    assert "element 0 is inf" in seen["closed"] and "rank 1" not in seen["closed"]
    assert "rank 1" in seen["expanded"]


def test_a_count_lists_its_tests(seen):
    (line,) = seen["known"]
    assert "known failure (wrong)" in line and "strides are ignored" in line


def test_long_lists_come_a_page_at_a_time(seen):
    assert (len(seen["first page"]), len(seen["second page"]), seen["more"]) == (200, 250, False)


def test_markup_stays_text_and_nothing_is_fetched(seen):
    assert MARKUP in seen["markup"]
    assert seen["foreign"] == [0, 0]
