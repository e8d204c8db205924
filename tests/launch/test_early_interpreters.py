"""Interpreters that start beside collection are like later ones, and never outlive pytest."""

import os
import signal
import sys

import psutil
import pytest
from inner_run import EXHAUSTIVE, TWO_TEMPLATES, wait_for

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2,
    reason="they are started only on Linux, with a processor to spare",
)

TWO = "--dist-device=cpu", "--dist-world-size=2"
IS_EARLY = """
    import os, pathlib, signal, subprocess, time, psutil, pytest, torch

    def is_early():
        return "launch.early" in " ".join(psutil.Process().cmdline())
"""


def test_the_second_template_starts_early_and_its_ranks_are_looked_after(project):
    project.write(
        conftest="import os\nos.environ['BEFORE_TORCH'] = '1'",
        test_it=IS_EARLY
        + """
    def test_ordinary():
        assert not psutil.Process().children()

    def test_place(world):
        assert is_early() == (world.rank == 1)
        assert "PYTHONHASHSEED" not in os.environ
        assert world.rank == 0 or not __import__("sys").__stdout__.seekable()

    def test_dies(world):
        if world.rank == 1:
            stray = subprocess.Popen(["sleep", "1000"], start_new_session=True)
            pathlib.Path("stray").write_text(str(stray.pid))
            os._exit(7)

    def test_successor(world):
        assert is_early() == (world.rank == 1)
        while psutil.pid_exists(int(pathlib.Path("stray").read_text())):
            time.sleep(0.01)
    """,
    )
    run = project.run(*TWO, env=TWO_TEMPLATES, new_interpreter=True)
    assert "start method fork," in run.output
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "passed"]
    assert "status 7" in run.cases["test_dies"].text


@pytest.mark.parametrize(
    "change",
    ["os.environ['LATE'] = '1'", pytest.param("os.umask(0o127)", marks=EXHAUSTIVE)],
)
def test_one_that_missed_a_change_is_not_used(project, change):
    project.write(
        test_it=f"{IS_EARLY}\n    {change}\n    def test_it(world): assert not is_early()"
    )
    assert project.run(*TWO, env=TWO_TEMPLATES).outcomes == {"test_it": "passed"}


@pytest.mark.slow
def test_places_start_early(project):
    test = "def test_it(): assert is_early() and RANK == os.environ['RANK']"
    project.write(test_it=f"{IS_EARLY}\n    RANK = os.environ['RANK']\n    {test}")
    assert project.run(*TWO, "--dist-all", env=TWO_TEMPLATES).outcomes == {"test_it": "passed"}


@pytest.mark.slow
def test_workers_templates_start_early(project):
    project.write(
        test_it=IS_EARLY
        + """
    def worker(rank):
        assert is_early()

    def test_it():
        torch.multiprocessing.spawn(worker, nprocs=2)
    """
    )
    assert project.run(*TWO, "--dist-adopt", env=TWO_TEMPLATES).outcomes == {"test_it": "passed"}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_last_run_shows_the_need_without_an_option(project):
    project.write(
        test_it=IS_EARLY
        + """
    @pytest.mark.world(2)
    def test_it(world):
        if world.rank == 1:
            print(is_early(), file=open("early", "a"), flush=True)
    """
    )
    (project.folder / "pytest.ini").write_text("[pytest]\ndist_device = cpu")
    for _ in range(2):
        assert project.run(env=TWO_TEMPLATES).status == 0
    assert (project.folder / "early").read_text().split() == ["False", "True"]


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["os.write(2, b'no device')", "raise OSError('no device')"])
def test_what_goes_wrong_in_importing_torch_is_shown(project, trouble):
    backend = f"import os\ndef load():\n    if os.getenv('LOCAL_RANK') == '1': {trouble}"
    project.write(backend=backend, test_it="import torch\ndef test_it(world): pass")
    (info := project.folder / "backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: backend\nVersion: 1")
    (info / "entry_points.txt").write_text("[torch.backends]\nbackend = backend:load")
    options = "-s", "--dist-start-method=forkserver"
    run = project.run(*TWO, *options, env=TWO_TEMPLATES, new_interpreter=True)
    assert "no device" in run.output and run.status == trouble.startswith("raise")


# Stands in for torch, whose import is all that the decision sees.
LOOKS_FOR_THEM = """
    import os, sys, time, psutil

    def ours():
        found = (p for p in psutil.process_iter(["cmdline", "cwd"]) if p.info["cwd"] == os.getcwd())
        return [p for p in found if "launch.keeper" in " ".join(p.info["cmdline"] or ())]

    if sys.argv[0] != "-c":
        print(bool(ours()), file=open("started", "w"), flush=True)
    if sys.argv[0] == "-c" or os.environ.get("STAY"):
        time.sleep(1000)
"""


def write_without_torch(project):
    project.write(
        torch=LOOKS_FOR_THEM,
        test_it="import torch\ndef test_ordinary(): assert not torch.ours()",
    )


def test_a_run_that_needs_none_ends_them_and_starts_none_the_next_time(project):
    write_without_torch(project)
    for expected in ("True", "False"):
        assert project.run(*TWO, env=TWO_TEMPLATES, new_interpreter=True).status == 0
        assert expected in (project.folder / "started").read_text()


def test_a_suite_that_forbids_sockets_can_import_torch(project):
    write_without_torch(project)
    project.write(conftest="import socket\ndef refuse(**_): 1 / 0\nsocket.socketpair = refuse")
    assert project.run(*TWO, env=TWO_TEMPLATES, new_interpreter=True).status == 0


def test_a_process_that_adopts_orphans_is_left_no_zombie(project):
    write_without_torch(project)
    project.write(
        conftest="""
            import atexit, psutil
            from pytest_distparallel.protocol import lifetime

            lifetime.adopt_orphans()
            atexit.register(lambda: print("children:", psutil.Process().children()))
        """
    )
    assert "children: []" in project.run(*TWO, env=TWO_TEMPLATES, new_interpreter=True).output
    assert "True" in (project.folder / "started").read_text()


def test_a_cache_that_cannot_be_written_brings_no_warning_of_ours(project):
    write_without_torch(project)
    run = project.run(*TWO, "-o", "cache_dir=torch.py/c", env=TWO_TEMPLATES, new_interpreter=True)
    assert run.status == 0 and "head_start" not in run.output


def test_none_is_started_to_list_the_tests(project):
    write_without_torch(project)
    assert project.run(*TWO, "--collect-only", env=TWO_TEMPLATES, new_interpreter=True).status == 0
    assert "False" in (project.folder / "started").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_pytest_is_ended_during_collection(project, number):
    write_without_torch(project)
    run = project.start(*TWO, env=TWO_TEMPLATES | {"STAY": "1"}, new_interpreter=True)
    wait_for(lambda: (project.folder / "started").exists() and len(run.survivors()) >= 3)
    run.process.send_signal(number)
    assert run.finish().status in (pytest.ExitCode.INTERRUPTED, -signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "victim", ["keeper", *(pytest.param(each, marks=EXHAUSTIVE) for each in ("pytest", "host"))]
)
def test_a_process_is_killed_during_a_test(project, victim):
    project.write(
        test_it=IS_EARLY
        + """
    def test_endless(world):
        subprocess.run(["sh", "-c", "sleep 1000 &"], start_new_session=True)
        torch.distributed.barrier()
        pathlib.Path(f"{world.rank}.new").write_text(str(os.getppid()))
        os.rename(f"{world.rank}.new", "keeper" if is_early() else "host")
        time.sleep(1000)
    """
    )
    run = project.start(*TWO, env=TWO_TEMPLATES)
    wait_for(lambda: all((project.folder / name).exists() for name in ("host", "keeper")))
    if victim == "pytest":
        run.process.kill()
        run.finish()
    else:
        psutil.Process(int((project.folder / victim).read_text())).kill()
        assert "its host was lost" in run.finish().cases["test_endless"].text
