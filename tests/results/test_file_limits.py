"""A file past a limit is refused, with the limit; whatever we write is within them."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from inner_run import PATIENCE
from report_samples import DATA, result, write_report
from shell import kept_variables

from pytest_distparallel.command import main
from pytest_distparallel.results import files, known_failures, report, report_writer
from pytest_distparallel.results.files import FileError
from pytest_distparallel.results.known_failures import baseline

V1 = DATA / "report_v1.json"
ENTRY = '[[known_failure]]\ntest = "t.py"\noutcome = "fail"\nreason = "why"\n'
DEEP = "is nested too deeply: the limit is 32 levels"
DIGITS = "too long: the limit is 100 characters"
LONG = "too long: the limit is 4,096 characters"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sparse(path, size):
    path.touch()
    os.truncate(path, size)


def report_with(value):
    return V1.read_text("utf-8").replace('"tests"', f'"later": {value}, "tests"')


@pytest.mark.parametrize("command", [["baseline"], ["compare", str(V1)], ["matrix"]])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("large.json", "large.json is too large: the limit is 2,048 MiB"),
        ("/dev/zero", "/dev/zero is a device. A report is a file or pipe of up to 2,048 MiB"),
        ("deep.json", DEEP),
        ("number.json", DIGITS),
    ],
)
def test_every_command_refuses_a_report_past_a_limit(tmp_path, capsys, command, name, message):
    sparse(tmp_path / "large.json", files.REPORT_BYTES + 1)
    (tmp_path / "deep.json").write_text(report_with("[" * 32 + "]" * 32), "utf-8")
    (tmp_path / "number.json").write_text(report_with("9" * 101), "utf-8")
    assert main([*command, name]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("value", ["[" * 31 + "]" * 31, "9" * 100, json.dumps("[9" * 200)])
def test_a_report_at_every_limit_opens(tmp_path, monkeypatch, value):
    path = tmp_path / "r.json"
    path.write_text(report_with(value), "utf-8")
    monkeypatch.setattr(files, "REPORT_BYTES", path.stat().st_size)
    assert report.load(path) == report.load(V1)


def test_a_pipe_is_read_up_to_the_limit(monkeypatch, capsys):
    monkeypatch.setattr(files, "REPORT_BYTES", 3 * files.MIB)
    for command, status in [(["cat", V1], 0), (["yes", " "], 2)]:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as source:
            assert main(["baseline", f"/dev/fd/{source.stdout.fileno()}"]) == status
    assert "is too large: the limit is 3 MiB" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_report_that_does_not_fit_in_memory_gets_an_error(tmp_path):
    sparse(tmp_path / "r.json", files.REPORT_BYTES)
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2**28, 2**28))\n"
        "from pytest_distparallel.command import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "baseline", "r.json"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 2 and "too large for the memory at hand" in ended.stderr


BAD_KNOWN_FAILURES = {
    "arrays": ("x = " + "[" * 100_000, DEEP),
    "inline tables": ("x = " + "{x = " * 100_000, DEEP),
    "one level too many": ("x = " + "[" * 32 + "]" * 32, DEEP),
    "dotted key": ("x." * 500_000 + "x = 1", DEEP),
    "dotted heading": ("[" + "x." * 500_000 + "x]", DEEP),
    "quoted dotted key": ("""'#' . "\\"=" .\t""" * 200_000 + "x = 1", DEEP),
    "key after odd strings": ('x = { a = \'\\\', b = """\\\\"""", ' + "x." * 500_000, DEEP),
    "decimal": (ENTRY + "world_size = " + "9" * 1_000_000, DIGITS),
    "hexadecimal": (ENTRY + "device = 0x" + "f" * 1_000_000, DIGITS),
    "range": (ENTRY + f"world_size = '>={'9' * 5000}'", f"a range is {LONG}"),
    "wildcards": (ENTRY.replace("t.py", "t.py::" + "*a" * 500_000), f"wildcards is {LONG}"),
    "path": (ENTRY.replace("t.py", "a/" * 500_000), f"path is {LONG}"),
    "unclosed strings": ('"""' + '\\"""' * 500_000, "is not valid TOML"),
    "long value": (ENTRY.replace('"fail"', f"'{'x' * 1_000_000}'"), "outcome must be"),
    "long quoted key": (ENTRY + f"'{'x' * 1_000_000}' = 1", "unknown key"),
}


@pytest.mark.parametrize("kind", BAD_KNOWN_FAILURES)
def test_known_failures_past_a_limit_get_a_short_error(tmp_path, kind):
    text, message = BAD_KNOWN_FAILURES[kind]
    (tmp_path / "k.toml").write_text(text)
    with pytest.raises(FileError, match=message) as error:
        known_failures.load(tmp_path / "k.toml")
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize("quotes", ['"', "'", '"""', "'''"])
def test_strings_and_comments_count_towards_no_limit(tmp_path, quotes):
    text = "a." * 100 + "[" * 100 + "9" * 200
    reason = f"{quotes}{text}{quotes}  # it's {text}"
    (tmp_path / "k.toml").write_text(ENTRY.replace('"why"', reason) * 2)
    assert [entry.reason for entry in known_failures.load(tmp_path / "k.toml")] == [text, text]


def test_doctor_refuses_known_failures_past_a_limit(tmp_path):
    sparse(tmp_path / "k.toml", files.KNOWN_FAILURES_BYTES + 1)
    command = [Path(sys.executable).with_name("distparallel"), "doctor"]
    # pytest-depends crashes as it unconfigures, after a usage error in any plugin before it.
    command += ["--dist-known-failures=k.toml", "-p", "no:depends"]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    ended = subprocess.run(command, env=kept_variables(), **options)
    assert ended.returncode == pytest.ExitCode.USAGE_ERROR
    assert "k.toml is too large: the limit is 256 MiB" in ended.stderr


def test_a_baseline_can_name_a_test_with_a_very_long_id(tmp_path):
    test_id = "t.py::test[" + '*."9' * 10_000 + "]"
    main(["baseline", write_report(tmp_path / "r.json", [result(test_id, "failed")]), "-o", "k"])
    (entry,) = known_failures.load(tmp_path / "k")
    assert known_failures.Patterns([entry]).matching(test_id) == [entry]


def failures(count):
    message = "é" * report_writer._MESSAGE_LIMIT
    details = ('E   File "a.py" │ line 1\n' * 1000)[: report_writer._DETAILS_LIMIT]
    return [
        result(f"t.py::test[{number:0200}]", "failed", message, details=details)
        for number in range(count)
    ]


def test_the_limits_have_room_for_100_000_of_the_longest_failures(tmp_path):
    write_report(tmp_path / "r.json", failures(100))
    assert 1000 * (tmp_path / "r.json").stat().st_size < files.REPORT_BYTES
    text = baseline(report.load(tmp_path / "r.json"))
    assert 1000 * len(text.encode()) < files.KNOWN_FAILURES_BYTES


@pytest.mark.parametrize(("limit", "kept"), [(55_000, 1000), (40_000, 0)])
def test_details_are_cut_until_a_report_can_be_read_back(tmp_path, monkeypatch, limit, kept):
    monkeypatch.setattr(files, "REPORT_BYTES", limit)
    written = failures(10)
    write_report(tmp_path / "r.json", written)
    assert report.load(tmp_path / "r.json").tests == tuple(
        replace(test, details=test.details[:kept] + "[cut to fit the report]") for test in written
    )


def test_what_could_not_be_read_back_is_not_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(files, "KNOWN_FAILURES_BYTES", 100)
    assert main(["baseline", str(V1), "-o", "k.toml"]) == 2
    assert "a baseline of 4 tests is too large" in capsys.readouterr().err
    monkeypatch.setattr(files, "REPORT_BYTES", 1000)
    with pytest.raises(FileError, match="even without details, the report is too large"):
        write_report(tmp_path / "r.json", failures(10))
    assert not list(tmp_path.iterdir())
