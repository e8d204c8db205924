"""No process outlives pytest, however it ends. `finish` fails on any that does."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from inner_run import START_METHODS, wait_for

TESTS = """
    import os, pathlib, signal, subprocess, time, pytest, torch.distributed as dist

    def test_before(world):
        dist.barrier()

    def test_endless(world):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "1000"])
        subprocess.run(["sh", "-c", "sleep 1000 &"], start_new_session=True)
        dist.barrier()
        if world.rank == 1:
            pathlib.Path("host.new").write_text(str(os.getppid()))
            os.rename("host.new", "host")
            time.sleep(1000)
        dist.barrier()

    def test_after(world):
        dist.barrier()
"""


@pytest.fixture(params=START_METHODS)
def running(request, project):
    project.write(test_endless=TESTS)
    (project.folder / "tmp").mkdir()
    bystander = subprocess.Popen(["sleep", "1000"])
    run = project.start(
        *("--dist-device=cpu", "--dist-world-size=2", f"--dist-start-method={request.param}"),
        env={"TMPDIR": str(project.folder / "tmp")},
    )
    try:
        wait_for((project.folder / "host").exists)
        # pytest, its host, two ranks and their four children. Each rank may have a fork server.
        assert len(run.survivors()) == (10 if request.param == "forkserver" else 8)
        yield run
        assert bystander.poll() is None
        # A pytest that is killed leaves the lock on its own temporary folder.
        left = {path.name for path in (project.folder / "tmp").rglob("*") if path.is_file()}
        assert left <= {".lock"}
    finally:
        for process in (bystander, run.process):
            process.kill()
            process.wait()


def test_ctrl_c_still_reports(running):
    os.killpg(running.process.pid, signal.SIGINT)
    assert running.finish().status == pytest.ExitCode.INTERRUPTED
    assert running.outcomes["test_before"] == "passed"
    assert "1 passed" in running.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_pytest_is_killed(running, number):
    running.process.send_signal(number)
    assert running.finish().status == -number


def test_the_host_is_killed(running, project):
    psutil.Process(int((project.folder / "host").read_text())).kill()
    outcomes = running.finish().outcomes
    assert outcomes == {"test_before": "passed", "test_endless": "failed", "test_after": "passed"}
    assert "ranks 0, 1 died: its host was lost" in running.cases["test_endless"].text


def test_ordinary_tests_see_no_child(project):
    project.write(
        test_it="""
            import os, psutil, pytest

            def test_before(world):
                pass

            def test_ordinary():
                assert not psutil.Process().children(recursive=True)
                with pytest.raises(ChildProcessError):
                    os.waitpid(-1, os.WNOHANG)
        """
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=1")
    assert run.status == 0


# Adopts orphans and reaps nothing, as a container's first process may.
NEGLIGENT_PARENT = """
import subprocess, sys, time
from pytest_distparallel.protocol import lifetime
lifetime.adopt_orphans()
kept = subprocess.Popen([sys.executable, *sys.argv[1:]])
time.sleep(1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a process adopt orphans")
def test_pytest_is_killed_and_never_reaped_while_its_child_holds_the_socket(project):
    project.write(
        test_it="""
            import os, pathlib, signal, time

            def test_before(world):
                pass

            def test_forks_and_dies():
                if (child := os.fork()) == 0:
                    time.sleep(1000)
                pathlib.Path("child.new").write_text(str(child))
                os.rename("child.new", "child")
                os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    launcher = (sys.executable, "-c", NEGLIGENT_PARENT)
    run = project.start("--dist-device=cpu", "--dist-world-size=1", launcher=launcher)
    try:
        wait_for((project.folder / "child").exists)
        expected = {run.process.pid, int((project.folder / "child").read_text())}
        wait_for(lambda: {process.pid for process in run.survivors()} == expected)
    finally:
        for process in run.survivors():
            process.kill()
        run.process.wait()


def test_a_suite_may_stub_psutil(project):
    project.write(
        conftest='import sys, types; sys.modules["psutil"] = types.ModuleType("psutil")',
        test_it="import time\ndef test_it(world): time.sleep(0.5)",
    )
    assert project.run("--dist-device=cpu", "--dist-world-size=1").outcomes == {"test_it": "passed"}
