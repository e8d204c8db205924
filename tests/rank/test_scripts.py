"""A test may end in a script's `sys.exit(0)`, unless that skips some of the test."""

import re
import runpy
import textwrap

import pytest

from pytest_distparallel.rank.scripts import failure_for

HELPERS = """
import contextlib, functools, io, runpy, sys, tempfile, unittest, pytest
from unittest import mock

def run(*arguments):
    result = runpy.run_path(str(SCRIPT), run_name="__main__")
    return result

def call(function):
    function()

class Trainer:
    def train(self):
        run()

@mock.patch.dict("os.environ", A="1")
@mock.patch("sys.argv", [""])
def patched():
    run()

@contextlib.contextmanager
def checked():
    yield
    assert False

def test():
"""
COMPLETE = [
    "run()",
    "run(\n    str(1),\n)",
    "_ = run()\npass",
    "patched()",
    "Trainer().train()",
    "call(lambda: run())",
    "call(functools.partial(run, 1))",
    "if SCRIPT:\n    run()\nelse:\n    assert False",
    "if SCRIPT:\n    run()\n    return\nassert False",
    "for _ in 'ab':\n    return run()",
    "match 1:\n    case 1:\n        run()\n    case 2:\n        assert False",
    "try:\n    run()\nexcept ValueError:\n    assert False\nfinally:\n    print()",
    "try:\n    1 / 0\nexcept ZeroDivisionError:\n    run()",
    "with mock.patch('sys.argv', ['']), mock.patch.object(sys, 'argv', ['']):\n    run()",
    "with mock.patch.dict('os.environ'), pytest.MonkeyPatch.context():\n    run()",
    "with open(SCRIPT), tempfile.TemporaryDirectory():\n    run()",
    "with contextlib.redirect_stdout(io.StringIO()):\n    run()",
]
CUT_OFF = [
    "run()\nassert False  # here",
    "run(); print()  # here",
    "if SCRIPT:\n    run()\nprint()  # here",
    "def helper():\n    run()\n    print()  # here\nhelper()",
    "for _ in 'ab':  # here\n    run()",
    "while True:  # here\n    run()",
    "[run() for _ in 'ab']  # here",
    "list(map(run, 'ab'))  # here",
    "assert run()  # here",
    "print(run())  # here",
    "run(run())  # here",
    "a, b = run()  # here",
    "if run():  # here\n    pass",
    "run()\nreturn print()  # here",
    "with pytest.raises(ValueError):  # here\n    run()",
    "with checked():  # here\n    return run()",
    "pytest.raises(ValueError, run)  # here",
    "unittest.TestCase().assertRaises(ValueError, run)  # here",
    "try:\n    run()\nexcept ValueError:\n    pass\nelse:\n    assert False  # here",
    "try:\n    assert False\nfinally:\n    run()  # here",
]


def outcome_of(folder, body, script="raise SystemExit"):
    (folder / "script.py").write_text(script)
    (file := folder / "case.py").write_text(HELPERS + textwrap.indent(body, "    "))
    names = {"SCRIPT": folder / "script.py"}
    exec(compile(file.read_text(), str(file), "exec"), names)
    with pytest.raises(SystemExit) as caught:
        names["test"]()
    return failure_for(caught.value, caught.tb.tb_next)


@pytest.mark.parametrize("body", COMPLETE)
def test_nothing_was_left(tmp_path, body):
    assert outcome_of(tmp_path, body) is None


@pytest.mark.parametrize("body", CUT_OFF)
def test_the_first_line_that_was_skipped_is_named(tmp_path, body):
    line = (HELPERS + body).partition("# here")[0].count("\n") + 1
    assert f"case.py:{line}\n" in str(outcome_of(tmp_path, body))


@pytest.mark.parametrize("code", ["", "None", "0", "False", "1", "'0'", "0.0"])
def test_only_status_zero_is_a_pass(tmp_path, code):
    failure = outcome_of(tmp_path, "run()", f"import sys; sys.exit({code})")
    assert isinstance(failure, SystemExit) if code in ("1", "'0'", "0.0") else failure is None


def test_an_exit_outside_a_script_stays_a_failure(tmp_path):
    assert isinstance(outcome_of(tmp_path, "run()\nsys.exit(0)", script=""), SystemExit)


def test_a_frame_without_source_may_have_had_more_to_do(tmp_path):
    (script := tmp_path / "script.py").write_text("raise SystemExit")
    with pytest.raises(SystemExit) as caught:
        exec("run(script)", {"run": runpy.run_path, "script": str(script)})
    assert "<string>:1" in str(failure_for(caught.value, caught.tb))


SCRIPT = """
    import os, sys, torch, torch.distributed as dist

    dist.barrier()
    if sys.argv[1:] == ["unmatched"] and dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
    if sys.argv[1:] == ["fork"] and (child := os.fork()):
        assert os.waitpid(child, 0)[1] == 0
    else:
        sys.exit(3 if sys.argv[1:] == ["error"] and dist.get_rank() else 0)
"""
SUITE = """
    import runpy, sys, unittest, pytest
    from unittest import mock

    pytestmark = pytest.mark.world(2)

    def run(*arguments):
        with mock.patch("sys.argv", ["train.py", *arguments]):
            runpy.run_path("train.py", run_name="__main__")

    def test_path():
        run()

    @mock.patch("sys.argv", ["train"])
    def test_module(monkeypatch):
        with monkeypatch.context():
            runpy.run_module("train", run_name="__main__")

    def test_caught():
        with pytest.raises(SystemExit):
            run()

    def test_child_exits():
        run("fork")
        print("the parent goes on")

    class Case(unittest.TestCase):
        def test_method(self):
            run()

        def test_method_cut_off_fails(self):
            run()
            self.fail()

        def test_clean_up_fails(self):
            self.addCleanup(self.fail, "in the clean-up")
            run()

    class EarlyCase(unittest.TestCase):
        def setUp(self):
            run()

        def test_set_up_fails(self):
            pass

    def test_cut_off_fails():
        run()
        assert False

    def test_status_fails():
        run("error")

    def test_own_exit_fails():
        sys.exit(0)

    def test_rule_fails():
        run("unmatched")
"""


def test_on_ranks(project):
    project.write(train=SCRIPT, test_suite=SUITE)
    run = project.run("--dist-device=cpu", "--dist-world-size=2")
    assert run.outcomes == {
        name: "failed" if name.endswith("fails") else "passed"
        for name in re.findall(r"def (test_\w+)", SUITE)
    }
    hinted = {name for name, case in run.cases.items() if "skipped the rest" in case.message}
    assert hinted == {"test_cut_off_fails", "test_method_cut_off_fails"}
    assert "in the clean-up" in run.cases["test_clean_up_fails"].message
    assert "rank 1: SystemExit: 3" in run.cases["test_status_fails"].message
    assert "unmatched" in run.cases["test_rule_fails"].message
