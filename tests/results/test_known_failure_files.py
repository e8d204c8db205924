from dataclasses import replace

import pytest
from report_samples import CPU, DATA

from pytest_distparallel.results.files import FileError
from pytest_distparallel.results.ids import bundled_suites
from pytest_distparallel.results.known_failures import KnownFailure, Patterns, escape, load

ENTRY = '[[known_failure]]\ntest = "t.py::test_a"\noutcome = "fail"\nreason = "why"\n'
V1 = DATA / "known_failures_v1.toml"


def load_text(tmp_path, text):
    (tmp_path / "known.toml").write_text(text)
    return load(tmp_path / "known.toml")


def matches(pattern, test_id):
    return bool(Patterns([KnownFailure("", pattern, "fail", "why")]).matching(test_id))


def test_the_first_published_format_loads():
    strided, schedule, _ = load(V1)
    assert (strided.outcome, strided.reason) == ("fail", "strides are ignored")
    assert strided.holds_in(CPU) and strided.holds_at(2) and not strided.holds_at(1)
    assert schedule.outcome == "skip"
    assert matches(schedule.test, "suites/pipeline/test_x.py::test_schedule[ZBV]")


def test_the_bundled_file_loads_and_names_bundled_tests():
    entries = load(bundled_suites() / "known_failures.toml")
    assert entries
    assert [entry.origin for entry in entries if not entry.test.startswith("suites/")] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", " \t\xa0\n"])
def test_a_file_saved_another_way_reads_the_same(tmp_path, encoding, newline):
    path = tmp_path / "known.toml"
    path.write_bytes(V1.read_text("utf-8").replace("\n", newline).encode(encoding))
    assert [replace(e, origin="") for e in load(path)] == [replace(e, origin="") for e in load(V1)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("reason", ["why", "naïve"])
def test_another_encoding_is_told_to_be_utf8(tmp_path, encoding, reason):
    path = tmp_path / "known.toml"
    path.write_bytes(ENTRY.replace("why", reason).encode(encoding))
    if (encoding, reason) == ("cp1252", "why"):
        assert load(path)[0].reason == reason  # The same bytes as in UTF-8.
    else:
        with pytest.raises(FileError, match=r"known\.toml.*Save the file as UTF-8"):
            load(path)


@pytest.mark.parametrize(
    ("pattern", "test_id", "expected"),
    [
        ("t.py::test_a", "t.py::test_a", True),
        ("t.py::test_a", "t.py::test_a[1]", True),
        ("t.py::test_a", "t.py::test_ab", False),
        ("t.py", "t.py::Case::test_a", True),
        ("a/b", "a/b/t.py::test_a", True),
        ("a/b", "a/bc/t.py::test_a", False),
        ("t.py::test_a[xy]", "t.py::test_ax", False),
        ("t.py::*[xy]", "t.py::test_a[xy]", True),
        ("t.py::*[xy]", "t.py::test_ax", False),
        ("t.py::test_a[x", "t.py::test_a[x/y]", False),
        ("*::test_?", "a/t.py::test_a[1]", True),
        ("*::test_?", "a/t.py::test_ab", False),
        ("t.py::test_a[2\\*3]", "t.py::test_a[2+3]", False),
        ("*[2\\*3]", "t.py::test_a[2*3]", True),
        ("*[2\\*3]", "t.py::test_a[2+3]", False),
        ("cafe\u0301.py", "caf\xe9.py::test_a", True),
        ("caf\xe9.py::*", "cafe\u0301.py::test_a", True),
        pytest.param("*a?" * 1000 + "b", "a" * 5000, False, id="a thousand stars"),
        ("*a" * 40 + "b", "a" * 200, False),
    ],
)
def test_patterns(pattern, test_id, expected):
    assert matches(pattern, test_id) is expected


@pytest.mark.parametrize("parameter", ["*", "a?", "\\*", "\\xe9", "[!a]", "a::b"])
def test_an_escaped_id_matches_itself_alone(parameter):
    pattern = escape(f"t.py::test[{parameter}]")
    assert matches(pattern, f"t.py::test[{parameter}]")
    assert not matches(pattern, "t.py::test[ab]")


@pytest.mark.parametrize(
    ("condition", "changes", "expected"),
    [
        ('device = " CPU "', {}, True),
        ('device = ["cuda", "xpu"]', {}, False),
        ('backend = "nccl"', {}, False),
        ('backend = "nccl"', {"device": "cuda", "backend": "cpu:gloo,cuda:nccl"}, True),
        ('backend = "gloo"', {"device": "cuda", "backend": "cpu:gloo,cuda:nccl"}, False),
        ('torch = "<2.9"', {}, False),
        ('torch = "==2.13.*"', {}, True),
        ('torch = ">=2.9"', {"torch_version": "2.9.0a0+git12ab"}, True),
        ('torch = "<2.9"', {"torch_version": "2.9.0.dev20250801+cu128"}, False),
        ("world_size = 4", {}, True),
        ("world_size = [3, 8]", {}, False),
        ('world_size = ">2, <8"', {}, True),
    ],
)
def test_conditions(tmp_path, condition, changes, expected):
    (entry,) = load_text(tmp_path, ENTRY + condition)
    assert (entry.holds_in(replace(CPU, **changes)) and entry.holds_at(4)) is expected


@pytest.mark.parametrize(
    ("second_entry", "message"),
    [
        (ENTRY + 'devise = "cpu"', "unknown key 'devise'. Did you mean 'device'?"),
        (ENTRY + "x = 1", "unknown key 'x'. Use test, outcome, reason"),
        (ENTRY.replace('"fail"', '"xfail"'), """outcome must be "fail" or "skip", not 'xfail'"""),
        (ENTRY.replace('"why"', '" "'), "reason must be"),
        (ENTRY.replace('reason = "why"', ""), "reason is missing"),
        (ENTRY + "torch = 2.8", 'torch must be a version range such as "<2.9"'),
        (ENTRY + 'torch = "2.8"', "torch must be a version range"),
        (ENTRY + "world_size = true", "world_size must be"),
        (ENTRY + "world_size = [2, 0]", "world_size must be"),
        (ENTRY + "device = []", "device must be"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, second_entry, message):
    with pytest.raises(FileError) as error:
        load_text(tmp_path, ENTRY + second_entry)
    assert f"known.toml, entry 2 (t.py::test_a): {message}" in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + "device = cpu\n", "not valid TOML.*line 5"),
        (ENTRY.replace("failure", "failures"), "unknown key 'known_failures'"),
        (ENTRY.replace("[[known_failure]]", "[known_failure]"), "double brackets"),
        ("known_failure = [1]", "double brackets"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(FileError, match=f"known.toml.*{message}"):
        load_text(tmp_path, text)
