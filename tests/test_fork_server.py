"""A forked pytest is like one that was started, and is held to the same checks."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fork_server import MARK, ForkedProcess, ForkServer
from inner_run import wait_for
from shell import kept_variables

from pytest_distparallel.protocol import lifetime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere nothing is forked")

DESCRIBES_ITSELF = """
    import gc, json, multiprocessing.spawn, os, signal, sys, tempfile, threading
    import torch

    def test_it():
        facts = {
            "arguments": [sys.argv, sys.orig_argv],
            "path": sys.path,
            "main": sys.modules["__main__"].__spec__.name,
            "folders": [os.getcwd(), tempfile.gettempdir()],
            "for children": multiprocessing.spawn.get_preparation_data("child")["orig_dir"],
            "variables": dict(os.environ),
            "handlers": [str(signal.getsignal(number)) for number in signal.valid_signals()],
            "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
            "leads": os.getpid() == os.getsid(0) == os.getpgid(0),
            "descriptors": sorted(os.listdir("/proc/self/fd")),
            "streams": [(s.encoding, s.line_buffering) for s in (sys.__stdout__, sys.__stderr__)],
            "threads": threading.active_count(),
            "collector": gc.isenabled(),
            "plugin": sorted(name for name in sys.modules if "distparallel" in name),
        }
        with open("facts", "w") as file:
            json.dump(facts, file)
"""


def test_a_fork_sees_what_a_new_interpreter_sees(project):
    project.write(test_it=DESCRIBES_ITSELF)

    def facts(kind, **options):
        run = project.run(env={"TMPDIR": str(project.folder), "EXTRA": "1"}, **options)
        assert isinstance(run.process, kind) and run.status == 0
        return json.loads((project.folder / "facts").read_text().replace(run.mark, "mark"))

    assert facts(ForkedProcess) == facts(subprocess.Popen, new_interpreter=True)


def test_forks_draw_different_random_numbers(project):
    project.write(
        test_it="""
            import random, numpy, torch

            def test_it():
                with open("draws", "a") as file:
                    print(random.random(), numpy.random.rand(), torch.initial_seed(), file=file)
        """
    )
    assert [project.run().status for _ in range(2)] == [0, 0]
    assert len(set((project.folder / "draws").read_text().split())) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"env": {"PYTHONHASHSEED": "2"}},
        {"env": {"OMP_NUM_THREADS": "1"}},
        {"env": {"HOME": "/absent"}},
        {"launcher": (sys.executable, "-u")},
        {"stderr": subprocess.DEVNULL},
    ],
    ids=["python", "torch", "machine", "launcher", "stream"],
)
def test_what_a_fork_would_miss_gets_a_new_interpreter(project, options):
    assert isinstance(project.run("--version", **options).process, subprocess.Popen)


@pytest.mark.parametrize(
    "start",
    [
        "os.fork() or time.sleep(1000)",
        "subprocess.Popen(['sleep', '1000'], start_new_session=True)",
    ],
    ids=["fork", "program"],
)
def test_an_orphan_is_caught_and_killed(project, start):
    project.write(test_it=f"import os, subprocess, time\ndef test_it(): {start}")
    run = project.start()
    assert isinstance(run.process, ForkedProcess)
    with pytest.raises(AssertionError, match="left behind"):
        run.finish(linger=0)
    wait_for(lambda: not run.survivors())


def test_waiting_and_signalling(project):
    project.write(conftest="import time; time.sleep(1000)")
    run = project.start()
    assert [process.pid for process in run.survivors()] == [run.process.pid]
    assert run.process.poll() is None
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(0.01)
    run.process.send_signal(signal.SIGTERM)
    assert run.finish().status == run.process.poll() == -signal.SIGTERM
    run.process.kill()


def test_the_exit_waits_for_threads_calls_handlers_and_flushes(project):
    project.write(
        conftest="""
            import atexit, threading

            NEVER_CLOSED = open("file", "w")
            NEVER_CLOSED.write("buffered")

            def pytest_unconfigure():
                threading.Timer(0.2, print, ["from a thread"]).start()
                atexit.register(print, "from a handler", end="")
        """,
        test_it="def test_it(): assert False",
    )
    run = project.run()
    assert run.status == 1
    assert run.output.endswith("from a thread\nfrom a handler")
    assert (project.folder / "file").read_text() == "buffered"


def test_the_server_ends_with_tests_that_are_killed(project):
    shutil.copy(Path(__file__).with_name("conftest.py"), project.folder)
    project.write(
        test_it="""
            import os, pathlib, psutil, signal

            def test_it(project):
                project.run("--version")
                (server,) = psutil.Process().children()
                pathlib.Path("server").write_text(str(server.pid))
                os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    assert project.run("-o", f"pythonpath={Path(__file__).parent}").status == -signal.SIGKILL
    server = int((project.folder / "server").read_text())
    wait_for(lambda: not lifetime.is_running(server))


def test_a_server_that_cannot_start_says_why(tmp_path):
    server = ForkServer(["absent"], kept_variables())
    with (tmp_path / "log").open("w") as log, pytest.raises(RuntimeError, match="named 'absent'"):
        server.start(["python"], tmp_path, {MARK: ""}, log)
    server.close()
