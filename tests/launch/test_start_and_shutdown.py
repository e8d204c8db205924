"""Choosing the start method, and ranks that do not start or do not stop."""

import pytest
from inner_run import each_start_method

TWO = ("--dist-device=cpu", "--dist-world-size=2")
THREE_TESTS = """
    import pytest

    @pytest.mark.xfail
    @pytest.mark.parametrize("index", range(2))
    def test_it(world, index):
        pass

    def test_ordinary():
        pass
"""


def test_reading_rank_at_import_gives_each_rank_its_own(project):
    project.write(
        test_it="""
            import os
            RANK = int(os.getenv("RANK", 0))

            def test_it(world):
                assert RANK == world.rank
        """
    )
    run = project.run(*TWO, new_interpreter=True)
    assert run.outcomes == {"test_it": "passed"}
    assert "fork servers because test_it.py:3 reads RANK during collection" in run.output


def test_an_openmp_pool_from_collection_does_not_hang_ranks(project):
    project.write(
        conftest="""
            import torch
            torch.set_num_threads(2)
            torch.ones(4_000_000).exp()
        """,
        test_it="""
            import torch

            def test_it(world):
                torch.set_num_threads(2)
                assert torch.zeros(4_000_000).exp().sum() == 4_000_000
        """,
    )
    run = project.run(*TWO, new_interpreter=True)
    assert run.outcomes == {"test_it": "passed"}
    assert "spawned because collection started a thread pool" in run.output


def test_a_thread_from_collection_is_there_on_the_ranks(project):
    project.write(
        test_it="""
            from concurrent.futures import ThreadPoolExecutor
            POOL = ThreadPoolExecutor(1, "loader")
            POOL.submit(int).result()

            def test_it(world):
                assert POOL.submit(int).result() == 0
        """
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=1")
    assert run.outcomes == {"test_it": "passed"}
    assert "spawned because collection started a thread (loader_0)" in run.output


def test_parameters_in_different_orders_are_refused(project):
    project.write(
        test_it="""
            import os, pytest
            VALUES = [(1,), (2,)][:: -1 if os.environ.get("RANK") == "1" else 1]

            @pytest.mark.parametrize("value", VALUES, ids=["own", "other"])
            def test_order(world, value):
                pass

            @pytest.mark.parametrize("name", [os.getpid()])
            def test_unstable_id(world, name):
                pass
        """
    )
    order, unstable = project.run(*TWO, "-k", "not other").cases.values()
    assert "parameters in different orders" in order.text
    assert "got value=(2,)" in order.text
    assert "did not collect the test" in unstable.text


def assert_said_once(run, *parts):
    first, second, ordinary = run.cases.values()
    assert (first.outcome, second.outcome, ordinary.outcome) == ("error", "error", "passed")
    for part in parts:
        assert part in first.text
    assert second.text.strip() == "ranks could not start; see test_it.py::test_it[0]"
    assert run.status == 1


def test_a_module_that_fails_to_import_only_on_a_rank(project):
    guard = "import os\n    assert os.environ.get('RANK') != '1', 'not on this rank'\n"
    project.write(test_it=f"    {guard}{THREE_TESTS}")
    assert_said_once(project.run(*TWO), "rank 1 could not start", "not on this rank")


@each_start_method
@pytest.mark.parametrize(
    ("action", "parts"),
    [
        ("os._exit(0)", ["rank 1 died: exit status 0", "conftest.py:4"]),
        ("raise OSError('no device')", ["rank 1 could not start", "OSError: no device"]),
    ],
    ids=["exits", "raises"],
)
def test_a_rank_that_fails_during_start_up(project, method, action, parts):
    hook = f"def pytest_distparallel_rank_setup(world):\n  if world.rank == 1:\n    {action}"
    project.write(test_it=THREE_TESTS, conftest=f"import os\n{hook}")
    assert_said_once(project.run(*TWO, f"--dist-start-method={method}"), *parts)


@each_start_method
def test_a_rank_that_hangs_during_start_up(project, method):
    hook = "import time\ndef pytest_distparallel_rank_setup():\n  time.sleep(1000)"
    project.write(test_it=THREE_TESTS, conftest=hook)
    options = ["--dist-device=cpu", "--dist-world-size=1", "--dist-timeout=1"]
    run = project.run(*options, f"--dist-start-method={method}")
    assert_said_once(run, "rank 0 did not start within", "time.sleep(1000)")


def test_a_rank_that_dies_between_tests_fails_the_run_and_is_replaced(project):
    project.write(
        test_it="""
            import os, pathlib, psutil, time

            def test_first(world):
                pathlib.Path(f"pid{world.rank}").write_text(str(os.getpid()))

            def test_kills_a_rank():
                rank = psutil.Process(int(pathlib.Path("pid1").read_text()))
                rank.kill()
                while rank.is_running():
                    time.sleep(0.01)

            def test_last(world):
                assert world.size == 2
        """
    )
    run = project.run(*TWO)
    assert run.status == 1 and "3 passed, 1 error" in run.output
    assert "rank 1 died between tests (SIGKILL" in run.output


def test_new_ranks_inherit_what_the_last_ones_imported_late(project):
    project.write(
        test_it="""
            import sys, pytest, torch

            @pytest.mark.xfail(strict=True)
            def test_first(world):
                assert "torch._dynamo" not in sys.modules
                torch.optim.SGD([torch.ones(1)])
                raise ValueError

            def test_second(world):
                assert "torch._dynamo" in sys.modules

            def test_controller():
                assert "torch._dynamo" not in sys.modules
        """
    )
    assert project.run("--dist-device=cpu", "--dist-world-size=1", new_interpreter=True).status == 0


def test_what_was_imported_is_finalised_as_pytest_exits(project):
    """Extension modules, such as triton's, list every object that is not."""
    project.write(
        test_it="""
        import os

        class Cycle:
            def __del__(self, write=os.write):
                write(1, b"finalised")

        kept = Cycle()
        kept.itself = kept

        def test_nothing(world):
            pass
        """
    )
    run = project.run(*TWO, "--dist-start-method=fork", new_interpreter=True)
    assert run.outcomes == {"test_nothing": "passed"}
    assert run.output.count("finalised") == 1


def test_one_machine_listens_on_loopback_only(project):
    project.write(
        test_it="""
            import psutil, torch.distributed as dist
            CONTROLLER = psutil.Process()

            def test_it(world):
                dist.barrier(dist.new_group())
                family = [psutil.Process(), psutil.Process().parent(), CONTROLLER]
                sockets = [c for process in family for c in process.net_connections()]
                assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
        """
    )
    assert project.run(*TWO).status == 0
