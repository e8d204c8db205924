"""compare, baseline and matrix, and the report files that they read."""

import json
import os
import stat
import subprocess
import sys

import pytest
from report_samples import CPU, DATA, MARKUP, result, write_report

from pytest_distparallel.command import main
from pytest_distparallel.results import report
from pytest_distparallel.results.files import write_atomically
from pytest_distparallel.results.known_failures import Patterns
from pytest_distparallel.results.known_failures import load as load_entries
from pytest_distparallel.results.report import Outcome

V1 = DATA / "report_v1.json"
V1_TEXT = V1.read_text("utf-8")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_version_1_report_loads_and_is_what_we_write(tmp_path):
    loaded = report.load(V1)
    assert loaded.environment == CPU
    assert {test.outcome for test in loaded.tests} == set(Outcome)
    report.save(loaded, tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(V1_TEXT)


def test_added_keys_and_a_byte_order_mark_change_nothing(tmp_path):
    text = V1_TEXT.replace('"duration"', '"later": 1, "duration"').replace("\n", "\r\n")
    (tmp_path / "r.json").write_bytes(text.encode("utf-8-sig"))
    assert report.load(tmp_path / "r.json") == report.load(V1)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_report_that_powershell_saved_reads_the_same(tmp_path, encoding):
    (tmp_path / "r.json").write_bytes(V1_TEXT.encode(encoding))
    assert report.load(tmp_path / "r.json") == report.load(V1)


def test_a_report_in_a_legacy_encoding_is_told_to_be_utf8(tmp_path, capsys):
    (tmp_path / "r.json").write_bytes(V1_TEXT.encode("cp1252"))
    assert main(["baseline", "r.json"]) == 2
    assert "r.json, line 18: not UTF-8 text. Save the file as UTF-8" in capsys.readouterr().err


BAD_REPORTS = {
    "truncated": (V1_TEXT[:900], "is truncated"),
    "empty": ("", "is truncated"),
    "xml": ("<testsuites/>", "is not JSON"),
    "nested": ("[" * 100_000, "is nested too deeply: the limit is 32 levels"),
    "foreign": ('{"version": 1, "tests": []}', "is not a report"),
    "list": ("[]", "is not a report"),
    "newer": (V1_TEXT.replace('"version": 1', '"version": 2'), "Upgrade pytest-distparallel"),
    "outcome": (V1_TEXT.replace('"outcome": "hung"', '"outcome": "x"'), "test 6: 'x' is not"),
    "duration": (V1_TEXT.replace("0.25", "NaN"), "test 1: 'duration' is nan"),
    "type": (V1_TEXT.replace('"complete": true', '"complete": "no"'), "'complete' is 'no'"),
    "repeat": (V1_TEXT.replace("test_known", "test_passed"), "listed twice"),
}


@pytest.mark.parametrize("kind", BAD_REPORTS)
def test_a_bad_report_gets_a_clear_error(tmp_path, capsys, kind):
    text, message = BAD_REPORTS[kind]
    (tmp_path / "bad.json").write_text(text, "utf-8")
    assert main(["matrix", str(V1), "bad.json"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("distparallel: bad.json ") and message in error
    assert not (tmp_path / "matrix.html").exists()


@pytest.mark.parametrize(
    ("old", "new", "heading", "status"),
    [
        ("passed", "passed", None, 0),
        ("passed", "wrong", "New failures", 1),
        ("passed", "known_failure", "New failures", 1),
        ("unsupported", "crashed", "New failures", 1),
        (None, "hung", "New failures", 1),
        ("passed", "unsupported", "Passed before, now skipped", 1),
        ("passed", None, "Vanished tests", 1),
        ("failed", "passed", "New passes", 0),
        (None, "passed", "New passes", 0),
        ("failed", "hung", None, 0),
        ("known_failure", "failed", None, 0),
        ("failed", "known_failure", None, 0),
    ],
)
def test_compare(tmp_path, capsys, old, new, heading, status):
    paths = [
        write_report(tmp_path / name, [result("t.py::test", outcome)] if outcome else [])
        for name, outcome in [("old.json", old), ("new.json", new)]
    ]
    assert main(["compare", *paths]) == status
    output = capsys.readouterr().out
    assert f"{heading} (1):\n  t.py::test" in output if heading else "t.py::test" not in output
    assert main(["compare", "--allow-missing", *paths]) == int(heading == "New failures")


def test_a_run_that_stopped_early_is_a_regression(tmp_path, capsys):
    old = write_report(tmp_path / "old.json", [])
    new = write_report(tmp_path / "new.json", [], complete=False)
    assert main(["compare", "--allow-missing", old, new]) == 1
    assert "stopped early" in capsys.readouterr().out


def test_baseline_expects_failures_and_skips_hangs(tmp_path):
    assert main(["baseline", str(V1), "-o", "known.toml"]) == 0
    entries = load_entries(tmp_path / "known.toml")
    assert {entry.test.partition("::")[2]: entry.outcome for entry in entries} == {
        "test_wrong[float16]": "fail",
        "test_crashed": "fail",
        "test_hung": "skip",
        "test_failed": "fail",
    }
    assert entries[0].reason == "wrong: element 0 is inf"
    assert entries[0].holds_in(CPU) and entries[0].holds_at(4) and not entries[0].holds_at(2)

    main(["baseline", str(V1), "-o", "known.toml", "--keep-known"])
    assert load_entries(tmp_path / "known.toml")[1].reason == "strides are ignored"


def test_baseline_keeps_odd_text_and_says_what_it_leaves_out(tmp_path, capsys):
    test_id = 't.py::test[a*b-"\\n"-😀\xa0]'
    results = [result(test_id, "failed", MARKUP), result("broken.py", "failed")]
    main(["baseline", write_report(tmp_path / "r.json", results), "-o", "known.toml"])
    (entry,) = load_entries(tmp_path / "known.toml")
    assert Patterns([entry]).matching(test_id) == [entry]
    assert entry.reason == f"failed: {MARKUP[:-1]}?"
    assert "broken.py has no entry" in capsys.readouterr().err


def test_markdown_sets_suites_against_reports(tmp_path, capsys):
    results = [result("suites/collectives/t.py::test", "passed")]
    other = write_report(tmp_path / "other.json", results, complete=False, exit_status=2)
    assert main(["matrix", str(V1), other]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[4:6] == [
        "| collectives | ❌ 1 passed, 1 wrong, 1 known failure, 1 unsupported | ✅ 1 passed |",
        "| pipeline | ❌ 1 crashed, 1 hung, 1 skipped | not run |",
    ]
    assert r"- **hung** suites/pipeline/test\_b.py::test\_hung: rank 0 waits in recv" in lines
    assert "- ⚠️ stopped early, with exit status 2" in lines


def test_markup_stays_text_in_markdown(tmp_path, capsys):
    main(["matrix", write_report(tmp_path / "r.json", [result("a|b/t.py::t", "failed", MARKUP)])])
    output = capsys.readouterr().out
    assert "| a\\|b |" in output and "<img" not in output
    assert r"\| \*b\* \`c\` \[d\](e)" in output


def test_reports_with_one_name_get_a_column_each(tmp_path, capsys):
    for folder in "ab":
        write_report(tmp_path / folder / "r.json", [])
    main(["matrix", "a/r.json", "b/r.json"])
    header = capsys.readouterr().out.splitlines()[2]
    assert "| a/r.json<br>" in header and "| b/r.json<br>" in header


def test_a_forgotten_file_name_does_not_cost_a_report(tmp_path):
    first, second = (write_report(tmp_path / name, []) for name in ("a.json", "b.json"))
    assert main(["matrix", "--html", first, second]) == 2
    assert report.load(tmp_path / "a.json").tests == ()


def test_ten_large_reports_fit_a_job_summary(tmp_path):
    results = [result(f"s{n % 7}/t.py::test[{n}]", "failed", f"{n} " * 20) for n in range(10_000)]
    write_report(tmp_path / "0.json", results)
    for copy in range(1, 10):
        os.link("0.json", f"{copy}.json")
    assert main(["matrix", *(f"{n}.json" for n in range(10)), "--markdown", "summary.md"]) == 0
    summary = (tmp_path / "summary.md").read_bytes()
    assert summary.count(b"10000 failed") == 10 and len(summary) < 2**20


def test_reading_reports_imports_neither_torch_nor_pytest():
    code = (
        "import sys; sys.modules.update(torch=None, pytest=None)\n"
        "from pytest_distparallel.command import main; sys.exit(main())"
    )
    subprocess.run([sys.executable, "-c", code, "matrix", V1], check=True, capture_output=True)


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "r.json", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"r.json": "old"}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(tmp_path / "pipe", "text")
        assert reader.read() == "text"
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
