"""Real runs in which a rank's failure could be lost, or a sound rank blamed."""

import re
import signal
import sys
import time

import pytest
from inner_run import Project, each_start_method, wait_for
from needs import needs_sim

TWO = ("--dist-device=cpu", "--dist-world-size=2")
LATE_MARKS = """
    import pytest

    MARKS = {
        "late_skipif": pytest.mark.skipif("sys.maxsize > 0", reason="late"),
        "late_marker_that_names": pytest.mark.xfail(raises=LookupError),
        "without_running": pytest.mark.xfail(run=False, strict=True),
    }

    def pytest_distparallel_planned(world_sizes):
        for item in world_sizes:
            for part, mark in MARKS.items():
                if part in item.name:
                    item.add_marker(mark)
"""


@each_start_method
def test_an_xfail_excuses_only_what_it_names(project, method):
    project.copy("excuses")
    project.write(conftest=LATE_MARKS)
    run = project.run(*TWO, f"--dist-start-method={method}")
    assert run.outcomes == {name: name.split("_")[1] for name in run.cases}
    assert len(run.cases) == 19
    text = run.cases["test_failed_by_another_error_that_comes_later"].text
    assert "the real one" in text
    assert "rank 0  failed as expected" in text
    assert run.cases["test_failed_by_a_hang_beside_an_xfail_call"].text.startswith("timeout")


@pytest.fixture(scope="module")
def retirements(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("retirements"))
    project.copy("retirements")
    return project.run(*TWO, "-v", "-rE", "--dist-stall=0.1")


def teardown_error(run, group):
    found = re.search(
        rf"ERROR at teardown of {group}\.test_it _+\n(.*?)\n[_=]{{9}}", run.output, re.S
    )
    return found[1] if found else ""


@pytest.mark.parametrize(
    "group",
    [
        "RankThatWaits",
        "RanksThatAllWait",
        "RankThatIsSlow",
        "FailureOnItsWayOut",
        "RankThatWaitsInItsTeardown",
        "Isolated",
        "OwnFixtureOfA.*?",
    ],
)
def test_retired_ranks_tear_down_and_are_heard(retirements, group):
    assert re.search(
        "rank 1 failed in teardown.*leaked", teardown_error(retirements, f"Test{group}"), re.S
    )


def test_a_teardown_that_needs_peers_who_are_out_of_step_is_a_warning(retirements):
    assert not teardown_error(retirements, "TestOnlyItsPeersAreMissing")
    assert "ranks 0, 1 could not finish tearing down fixtures" in retirements.output
    assert "10 passed, 8 xfailed, 1 xpassed, 2 warnings, 8 errors" in retirements.output


def test_every_teardown_problem_is_reported(retirements):
    text = teardown_error(retirements, "TestSeveralAtOnce")
    for problem in ("AssertionError: leaked", "also leaked", "OSError: in the pytest process"):
        assert problem in text


def test_the_reason_for_each_replacement_can_be_seen(project, retirements):
    listed = retirements.output.partition(" ranks replaced ")[2]
    assert "the test failed as expected\n  test_retirements.py::TestRankThatWaits" in listed
    project.write(
        test_it="""
            import torch.distributed as dist

            def test_uneven(world):
                dist.new_group([0])
        """
    )
    output = project.run(*TWO, "-rP", "-p", "xdist", "-n1").output
    assert re.search(" Ranks replaced -+\nthe ranks differ in how many groups", output)


CRASHES = {
    "died while shutting down: SIGABRT": """
        import atexit, os

        def test_it(world):
            atexit.register(os.abort)

        def test_ordinary_and_last():
            pass
    """,
    "rank 1 died between tests (SIGKILL": """
        import os, pathlib, psutil, pytest, time

        def test_it(world):
            pathlib.Path(f"pid{world.rank}").write_text(str(os.getpid()))

        @pytest.mark.xfail
        def test_ordinary_and_last():
            rank = psutil.Process(int(pathlib.Path("pid1").read_text()))
            rank.kill()
            while rank.is_running():
                time.sleep(0.01)
    """,
}


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ([], 0),
        (["--dist-strict", "-p", "rerunfailures", "--reruns=1"], 1),
        (["-Werror", "-p", "xdist", "-n1"], 1),
    ],
)
@pytest.mark.parametrize("message", CRASHES)
def test_a_crash_outside_any_test_fails_a_strict_run(project, message, options, status):
    project.write(test_it=CRASHES[message])
    run = project.run(*TWO, *options)
    assert message in run.output
    assert run.status == status


LATE_EXCEPTIONS = """
    import threading, time, warnings, pytest

    @pytest.fixture(scope="module")
    def warns_at_its_end():
        yield
        warnings.warn("from a teardown")

    def test_thread(world, warns_at_its_end):
        def fail():
            time.sleep(0.5)
            raise OSError("from a thread")

        threading.Thread(target=fail).start()

    def test_cycle(world):
        class Lost:
            def __del__(self):
                raise OSError("from a finalizer")

        lost = Lost()
        lost.itself = lost
"""


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="pytest itself drops them before 8.4")
@each_start_method
@pytest.mark.parametrize(("options", "status"), [([], 0), (["-Werror"], 1)])
def test_late_exceptions_are_warnings_as_in_pytest(project, method, options, status):
    project.write(test_it=LATE_EXCEPTIONS)
    run = project.run(*TWO, *options, f"--dist-start-method={method}")
    for source in ("thread", "finalizer", "teardown"):
        assert re.search(f"(OSError|UserWarning): from a {source}", run.output)
    assert run.status == status


FAILS_ON_RANK_ONE = """
    import os, pytest

    @pytest.mark.xfail(raises=pytest.fail.Exception)
    @pytest.mark.world(2)
    def test_marked():
        assert os.environ.get("RANK") != "1"

    def test_unmarked():
        assert os.environ.get("RANK") != "1"
"""


def test_a_collection_error_under_xdist_keeps_no_test_from_its_ranks(project):
    project.write(test_it=FAILS_ON_RANK_ONE, test_broken="import nowhere")
    run = project.run(*TWO, "-p", "xdist", "-n1")
    assert run.cases["test_marked"].text.count("rank 1 failed") == 1


@pytest.mark.parametrize(("options", "other"), [([], "passed"), (["--dist-all"], "failed")])
def test_a_test_that_another_plugin_runs_in_one_process_fails(project, options, other):
    project.write(
        test_it=FAILS_ON_RANK_ONE,
        conftest="""
            from _pytest.runner import runtestprotocol

            def pytest_runtestloop(session):
                for item in session.items:
                    runtestprotocol(item)
                return True
        """,
    )
    run = project.run(*TWO, *options)
    assert run.outcomes == {"test_marked": "failed", "test_unmarked": other}
    assert "was about to run in the pytest process" in run.cases["test_marked"].text


def test_a_short_deadline_limits_neither_the_start_nor_the_retirement(project):
    project.write(
        conftest="import time\ndef pytest_distparallel_rank_setup():\n  time.sleep(7.5)",
        test_it="""
            import time, pytest

            @pytest.fixture(scope="module")
            def slow_to_end():
                yield
                time.sleep(2.5)

            @pytest.mark.world(1, timeout=2, isolate=True)
            def test_quick(slow_to_end):
                pass

            def test_ordinary():
                pass
        """,
    )
    assert project.run(*TWO).status == 0


def test_a_suspended_pytest_is_no_timeout(project):
    project.write(
        test_it="""
            import pathlib, time

            def test_it(world):
                pathlib.Path(f"started{world.rank}").touch()
                while not pathlib.Path("suspended").exists():
                    time.sleep(0.01)
                print("more than a socket holds " * 10_000)
        """
    )
    run = project.start(*TWO, "--dist-timeout=4")
    wait_for((project.folder / "started0").exists)
    run.process.send_signal(signal.SIGSTOP)
    time.sleep(4.5)
    (project.folder / "suspended").touch()
    run.process.send_signal(signal.SIGCONT)
    assert run.finish().outcomes == {"test_it": "passed"}


def test_an_ordinary_tests_clocks_and_children_leave_the_ranks_alone(project):
    project.write(
        conftest="""
            import os, time, pytest
            from _pytest.runner import runtestprotocol

            # As pytest-forked does, whose own child fails on pytest 9.2.
            def pytest_runtest_protocol(item, nextitem):
                if item.name == "test_in_a_child":
                    if os.fork() == 0:
                        reports = runtestprotocol(item, log=False)
                        os._exit(any(report.failed for report in reports))
                    assert os.wait()[1] == 0
                    return True

            @pytest.hookimpl(wrapper=True)
            def pytest_runtest_makereport():
                report = yield
                report.verdict = "a plugin's own field"
                return report

            @pytest.fixture(scope="session")
            def slow_to_end():
                yield
                time.sleep(2.5)
        """,
        test_a="""
            import time, pytest, torch, torch.distributed as dist
            from unittest import mock

            @pytest.fixture(scope="module")
            def stopped_clock():
                with mock.patch("time.monotonic", return_value=time.monotonic()):
                    yield

            def test_stops_the_clock(stopped_clock):
                pass

            @pytest.mark.xfail(strict=True)
            def test_deadlocks(world):
                dist.recv(torch.ones(1), 1 - world.rank)
        """,
        test_b="""
            def test_before(world):
                pass

            def test_in_a_child():
                pass
        """,
        test_c="""
            import pytest

            def test_after(world, slow_to_end):
                pass

            @pytest.mark.timeout(2)
            def test_in_a_hurry():
                pass
        """,
    )
    run = project.run(*TWO, "-p", "timeout")
    assert (run.status, len(run.cases)) == (0, 5)


def test_setup_only_reports_what_goes_wrong_in_fixtures(project):
    project.write(
        test_it="""
            import os, pytest, torch, torch.distributed as dist

            @pytest.fixture(params=["crashes", "deadlocks", "fails_to_end", "works"])
            def fixture(request, world):
                if request.param == "crashes":
                    os.abort()
                if request.param == "deadlocks":
                    dist.recv(torch.ones(1), 1 - world.rank)
                yield
                assert request.param != "fails_to_end"

            def test_it(fixture):
                pass
        """
    )
    run = project.run(*TWO, "--setup-only", "--dist-stall=0.1")
    assert list(run.outcomes.values()) == ["error", "error", "error", "passed"]


def test_exiting_with_status_0_hides_no_teardown_error(project):
    project.write(
        test_it="""
            import pytest

            @pytest.fixture(scope="session")
            def leak():
                yield
                raise OSError("leaked")

            def test_it(world, leak):
                pytest.exit("done", returncode=0)
        """
    )
    run = project.run(*TWO)
    assert "OSError: leaked" in run.output
    assert run.status == 1


@needs_sim
def test_a_teardown_that_is_lost_on_a_device_is_a_warning(project):
    project.write(
        test_it="""
            import datetime, pytest, torch, torch.distributed as dist

            @pytest.fixture
            def own():
                yield

            @pytest.mark.xfail(raises=KeyError)
            def test_waits(world, own):
                {1: None}[world.rank]
                dist.barrier()

            @pytest.mark.xfail(raises=KeyError)
            def test_times_out(world):
                group = dist.new_group(timeout=datetime.timedelta(seconds=3))
                {1: None}[world.rank]
                dist.barrier(group)
        """
    )
    run = project.run("--dist-device=sim", "--dist-world-size=2")
    assert set(run.outcomes.values()) == {"xfailed"}
    assert re.search("::test_waits\n.*rank 1 could not finish tearing down", run.output)


def test_a_thread_whose_wait_we_broke_off_raises_no_alarm(project):
    project.write(
        test_it="""
            import threading, time, pytest, torch.distributed as dist

            @pytest.fixture
            def time_to_raise():
                yield
                time.sleep(0.3)

            @pytest.mark.xfail(raises=KeyError)
            def test_it(world, time_to_raise):
                {1: None}[world.rank]
                (thread := threading.Thread(target=dist.barrier)).start()
                thread.join()
        """
    )
    assert project.run(*TWO, "-Werror").outcomes == {"test_it": "xfailed"}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="unittest holds it until tearDown is over")
def test_a_unittest_failure_is_heard_though_its_teardown_waits(project):
    project.write(
        test_it="""
            import unittest, pytest, torch.distributed as dist

            @pytest.mark.world
            class TestCaseThatWaitsAfterFailing(unittest.TestCase):
                def tearDown(self):
                    if dist.get_rank():
                        dist.barrier()

                def test_it(self):
                    if dist.get_rank() == 0:
                        pytest.xfail("only here")
                    self.fail("leaked")
        """
    )
    run = project.run(*TWO)
    assert "AssertionError: leaked" in run.output
    assert run.status == 1
