"""The pytest process leaves out its last garbage collections only where nothing is lost."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the exit is Python's")

PROGRAM = """
import atexit, gc, os, sys
from pytest_distparallel.compat import private_python
from pytest_distparallel.controller import quick_exit
from pytest_distparallel.launch import resources

class Cycle: ...
kept = Cycle()
kept.itself = kept
{before}
held = resources.snapshot()
{after}
freeze = private_python.freeze_garbage
private_python.freeze_garbage = lambda: (freeze(), os.write(2, b"frozen"))
quick_exit.arrange(held)
sys.exit(3)
"""

# What is done before and after pytest starts, to leave some work for the exit.
WORK = {
    "finalizer": ("", "Cycle.__del__ = lambda _, write=os.write: write(1, b'done')"),
    "buffer": ("", "kept.file = open(1, 'w', closefd=False); kept.file.write('done')"),
    "generator": (
        "",
        "def steps(write=os.write):\n try: yield\n finally: write(1, b'done')\n"
        "next(each := steps()); kept.steps = each; del each",
    ),
    "older exit handler": (
        "def late():\n kept.file = open(1, 'w', closefd=False); kept.file.write('done')\n"
        "atexit.register(late)",
        "",
    ),
}
OPEN_DATABASE = """
import sqlite3
kept.database = sqlite3.connect("database")
kept.database.executescript("pragma journal_mode=wal; create table t(x)")
"""


def end(folder, before="", after=""):
    command = [sys.executable, "-c", PROGRAM.format(before=before, after=after)]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 3, ended.stderr
    return ended


def test_all_else_happens_in_a_quick_exit(tmp_path):
    after = """
        import ctypes, threading, weakref
        from multiprocessing import resource_tracker
        resource_tracker.ensure_running()
        threading.Timer(0.05, print, ["thread"]).start()
        weakref.finalize(kept, print, "finalize")
        atexit.register(print, "handler")
        ctypes.CDLL(None).puts(b"native")
    """
    ended = end(tmp_path, after=textwrap.dedent(after))
    assert ended.stderr == "frozen"
    assert sorted(ended.stdout.split()) == ["finalize", "handler", "native", "thread"]


@pytest.mark.parametrize("name", WORK)
def test_an_object_with_work_left_is_finalised(tmp_path, name):
    ended = end(tmp_path, *WORK[name])
    assert ended.stderr == ""
    # Python itself may close a file in a cycle before it has flushed the buffer around it.
    assert ended.stdout == "done" or "file" in "".join(WORK[name])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_native_object_that_holds_a_file_is_destroyed(tmp_path, when):
    assert end(tmp_path, **{when: OPEN_DATABASE}).stderr == ""
    assert [path.name for path in tmp_path.iterdir()] == ["database"]


@pytest.mark.parametrize(("test", "is_quick"), [("test_ranks", True), ("test_ordinary", False)])
def test_only_a_run_with_ranks_exits_quickly(project, test, is_quick):
    project.write(
        conftest="""
            from pytest_distparallel.compat import private_python

            def pytest_terminal_summary():
                private_python.freeze_garbage = lambda: print("frozen")
        """,
        test_it="def test_ranks(world): assert False\ndef test_ordinary(): assert False",
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=1", "-k", test, new_interpreter=True)
    assert run.status == 1
    assert run.output.endswith("frozen\n") == is_quick


LEAVING_WORK = """
    import pytest, torch.distributed as dist

    def test_ranks(world): pass

    class TestOrdinary:
        def test_file(self):
            type(self).log = open("log", "w")
            self.log.write("kept")

        def test_store(self):
            type(self).stores = {"by name": dist.FileStore("store", 1)}
            self.stores["by name"].set("key", "value")
"""


@pytest.mark.slow
@pytest.mark.parametrize("tests", ["file or store", "file or ranks", "store or ranks"])
def test_what_a_class_keeps_is_finalised_as_without_the_plugin(project, tests):
    # pytest does so for a wheel, whose modules then lead to the session through their loader.
    as_installed = "import pytest; pytest.register_assert_rewrite('pytest_distparallel')"
    project.write(test_it=LEAVING_WORK, as_installed=as_installed)
    options = "--dist-device=cpu", "--dist-world-size=2", "-k", tests
    run = project.run(*options, env={"PYTEST_ADDOPTS": "-p as_installed"}, new_interpreter=True)
    assert "2 passed" in run.output and not (project.folder / "store").exists()
    assert "file" not in tests or (project.folder / "log").read_text() == "kept"
