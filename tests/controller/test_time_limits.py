"""A deadline measures only its own test, whatever happens to the pytest process's clocks."""

import signal
import time

from inner_run import wait_for

TWO = ("--dist-device=cpu", "--dist-world-size=2")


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
