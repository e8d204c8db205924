"""What an xfail excuses on real ranks, and what it must not hide."""

import re
import sys

import pytest
from inner_run import each_costly_start_method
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


@each_costly_start_method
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
