"""A teardown or an exit is waited for, and one that has to be cut fails the run."""

import os
import shutil
import signal
import subprocess

import pytest
from inner_run import wait_for

from pytest_distparallel.protocol.codec import decode, encode, exact_or_text
from pytest_distparallel.protocol.messages import Finished

TWO = ("--dist-device=cpu", "--dist-world-size=2")


def test_what_outlasts_the_deadline_is_cut_and_named(project):
    project.write(
        test_it="""
            import atexit, threading, time, pytest, torch.distributed as dist

            def test_thread(world):
                if world.rank == 1:
                    threading.Thread(target=time.sleep, args=(1000,), name="saver").start()

            @pytest.mark.world(isolate=True)
            def test_handler(world):
                def upload():
                    time.sleep(1000 * (1 - world.rank))
                atexit.register(upload)

            @pytest.fixture
            def server(world):
                yield
                time.sleep(1000 * (1 - world.rank))

            def test_teardown(world, server):
                assert world.rank == 0
                dist.barrier()
        """
    )
    run = project.run(*TWO, "--dist-timeout=1.5", "-rE")
    assert run.status == 1
    for cut in (
        'rank 1 had to be killed before the end of the thread "saver"',
        "rank 0 had to be killed before the end of exit handlers (upload, test_it.py:11)",
        "rank 0 had to be killed before the end of a teardown (server, test_it.py:17)",
    ):
        assert f"{cut}: the deadline of 1.5 s had passed" in run.output


def test_a_thread_that_nothing_can_wake_is_not_waited_for_until_the_deadline(project):
    source = "def test_it(world): threading.Thread(target=threading.Event().wait).start()"
    project.write(test_it=f"import threading\n{source}")
    run = project.run("--dist-device=cpu", "--dist-world-size=1")
    assert run.status == 1
    assert "nothing could end it" in run.cases["test_it"].text


def test_an_error_as_executors_are_stopped_is_only_printed_as_python_prints_it(project):
    project.write(
        test_it="""
            import atexit, concurrent.futures, os, pathlib, threading

            def test_it(world):
                pool = test_it.pool = concurrent.futures.ProcessPoolExecutor(1)
                pool.submit(int).result()
                atexit.register(pathlib.Path(f"handled{world.rank}").touch)
                # As when a pool that was collected closes its pipe just as the exit writes to it.
                descriptors = [-1]
                threading._register_atexit(lambda: descriptors and os.write(descriptors.pop(), b""))
        """
    )
    run = project.run(*TWO, "-s", "-W", "error::pytest.PytestWarning")
    assert (run.status, run.outcomes) == (0, {"test_it": "passed"})
    assert run.output.count("OSError: [Errno 9] Bad file descriptor") == 2
    assert len(list(project.folder.glob("handled*"))) == 2


INTERRUPTED = """
    import pathlib, time, pytest, torch.distributed as dist

    def saving(world, name, seconds):
        yield
        pathlib.Path(f"began-{name}{world.rank}").touch()
        time.sleep(seconds)
        dist.barrier()
        pathlib.Path(f"saved-{name}{world.rank}").touch()

    @pytest.fixture(scope="session")
    def results(world):
        yield from saving(world, "results", SECONDS)

    @pytest.fixture
    def logs(world):
        yield from saving(world, "logs", 0)

    def test_it(world, results, logs):
        dist.barrier()
        try:
            pathlib.Path(f"running{world.rank}").touch()
            time.sleep(1000)
        finally:
            time.sleep(1.5)
            pathlib.Path(f"saved-finally{world.rank}").touch()
"""


def interrupted(project, seconds):
    project.write(test_it=INTERRUPTED.replace("SECONDS", str(seconds)))
    run = project.start(*TWO)
    wait_for(lambda: len(list(project.folder.glob("running*"))) == 2)
    os.killpg(run.process.pid, signal.SIGINT)
    return run


def test_after_ctrl_c_teardowns_finish_together(project):
    assert interrupted(project, 1.5).finish().status == pytest.ExitCode.INTERRUPTED
    assert len(list(project.folder.glob("saved*"))) == 6


def test_a_second_ctrl_c_ends_the_wait_and_says_what_was_cut(project):
    run = interrupted(project, 1000)
    wait_for(lambda: "waiting for ranks 0, 1 to finish a teardown" in run.output)
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish().status == pytest.ExitCode.INTERRUPTED
    assert "ranks 0, 1 had to be killed before the end of a teardown" in run.output


def test_a_peers_failure_cuts_neither_a_finally_nor_unittests_teardown(project):
    project.write(
        test_it="""
            import pathlib, time, unittest, pytest, torch.distributed as dist

            def save(name):
                pathlib.Path(f"saved-{name}{dist.get_rank()}").touch()

            def test_finally(world):
                assert world.rank == 0
                try:
                    time.sleep(1000)
                finally:
                    time.sleep(1.5)
                    save("finally")

            @pytest.mark.usefixtures("world")
            class TestCase(unittest.TestCase):
                def tearDown(self):
                    save("teardown")

                def test_waits(self):
                    self.addCleanup(save, "cleanup")
                    self.assertEqual(dist.get_rank(), 0)
                    dist.barrier()
        """
    )
    assert project.run(*TWO).outcomes == {"test_finally": "failed", "test_waits": "failed"}
    saved = {path.name.removeprefix("saved-") for path in project.folder.glob("saved*")}
    assert saved == {"finally0", "teardown0", "teardown1", "cleanup0", "cleanup1"}


def test_a_thread_may_use_the_store_after_rank_0_has_finished(project):
    project.write(
        test_it="""
            import pathlib, threading, time, torch.distributed as dist

            def test_it(world):
                store = dist.group.WORLD.get_group_store()

                def save():
                    time.sleep(0.5)
                    pathlib.Path("saved").write_text(str(store.add("saves", 1)))

                if world.rank == 1:
                    threading.Thread(target=save).start()
        """
    )
    assert project.run(*TWO).status == 0
    assert (project.folder / "saved").read_text() == "1"


def test_a_rank_that_may_die_exits_as_python_does(project):
    project.write(
        test_it="""
            import sys, pytest
            KEPT = []

            @pytest.mark.world(2, may_die=[1])
            def test_it(world):
                KEPT.append(open(f"rows{world.rank}", "w"))
                KEPT[0].write("row")
                if world.rank == 1:
                    sys.exit(3)
        """
    )
    assert project.run(*TWO).status == 0
    assert [path.read_text() for path in project.folder.glob("rows*")] == ["row"] * 2


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_destructors_of_a_library_that_collection_loaded_run_on_the_ranks(project):
    source = """
        #include <cstdio>
        static int rows = 0;
        static void save(const char* name) {
          if (rows) { FILE* file = fopen(name, "a"); fprintf(file, "%d", rows); fclose(file); }
        }
        static struct Writer { ~Writer() { save("by_object"); } } writer;
        __attribute__((destructor)) static void finish() { save("by_function"); }
        extern "C" void add() { rows++; }
    """
    compiler = ["c++", "-shared", "-fPIC", "-o", "own.so", "-x", "c++", "-"]
    subprocess.run(compiler, input=source, text=True, cwd=project.folder, check=True)
    project.write(
        test_it="import ctypes\nOWN = ctypes.CDLL('./own.so')\ndef test(world): OWN.add()"
    )
    run = project.run(*TWO)
    assert run.status == 0 and "start method fork," in run.output
    assert [path.read_text() for path in project.folder.glob("by_*")] == ["11"] * 2


def test_an_installed_plugin_finishes_on_forked_ranks_and_the_runs_reports_stand(project):
    (installed := project.folder / "site-packages").mkdir()
    (installed / "gatherer.py").write_text(
        "import atexit, os\n"
        "SEEN = []\n"
        "def save(name): SEEN and print(*SEEN, file=open(name, 'a'))\n"
        "atexit.register(save, 'at_exit')\n"
        "def pytest_runtest_call(item): SEEN.append(item.name)\n"
        "def pytest_sessionfinish(): save('at_the_end')\n"
    )
    project.write(test_it="def test_fails(world): assert False\ndef test_passes(world): pass")
    project.write(conftest="pytest_plugins = ['gatherer']")
    run = project.run(*TWO, "-o", "pythonpath=site-packages")
    assert run.outcomes == {"test_fails": "failed", "test_passes": "passed"}
    assert "start method fork," in run.output
    for name in ("at_exit", "at_the_end"):
        seen = (project.folder / name).read_text().split()
        assert seen == ["test_fails"] * 2 + ["test_passes"] * 2
    assert "test_fails" in (project.folder / ".pytest_cache/v/cache/lastfailed").read_text()


class Unshowable:
    def __str__(self):
        raise OSError


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "arrives"),
    [
        ({"$message": "tuple", (1, 2): [None, 1.5]}, {"$message": "tuple", (1, 2): [None, 1.5]}),
        ([{1}], "[{1}]"),
        ("\ud800", "\ud800"),
        (Unshowable(), "<Unshowable that cannot be shown>"),
        (nested(200_000), "<list that cannot be shown>"),
    ],
    ids=["keys", "set", "surrogate", "unshowable", "deep"],
)
def test_any_recorded_value_can_be_sent(value, arrives):
    message = decode(encode(Finished(properties=[("name", exact_or_text(value))])))
    assert message.properties == [["name", arrives]]


def test_a_rank_with_no_library_of_the_users_does_not_finalise_python(project, two_ranks):
    """The simulated device's threads outlive the interpreter, and could abort the rank there."""
    project.write(
        test_it="""
            import ctypes

            def test_it(world):
                assert ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).abort) == 0
        """
    )
    run = project.run(*two_ranks)
    assert (run.status, run.outcomes) == (0, {"test_it": "passed"})


def test_python_is_not_finalised_while_a_probe_is_answered(project):
    """A thread that comes back from torch's C++ by then aborts the process."""
    project.write(
        test_it="""
            import atexit, ctypes, threading, time, torch
            from pytest_distparallel.comms.probe import Responder

            def test_it(world):
                is_asked, position = threading.Event(), Responder._position

                # The module's globals are gone before it ends.
                def slowly(responder, detailed, time=time, torch=torch):
                    if responder.phase == "exiting" and not is_asked.is_set():
                        is_asked.set()
                        end = time.monotonic() + 2
                        while time.monotonic() < end:
                            torch.ones(100).sum()
                    return position(responder, detailed)

                Responder._position = slowly
                atexit.register(is_asked.wait)
                # It may now have a native exit handler, for which Python is finalised.
                ctypes.CDLL(None).on_exit
        """
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=1")
    assert (run.status, run.outcomes) == (0, {"test_it": "passed"})
