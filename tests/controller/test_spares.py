"""The next world starts beside the present one, and no test can tell."""

import sys

import pytest
from inner_run import TWO_TEMPLATES

from pytest_distparallel.controller.spares import may_overlap
from pytest_distparallel.devices import Device

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked on Linux alone")

ISOLATED = ("--dist-world-size=2", "--dist-isolate")
ON_CPU = ("--dist-device=cpu", *ISOLATED)
HELPERS = """
    import os, pathlib, time, psutil, torch.distributed as dist

    def note(text):
        with open("log", "a") as log:
            print(text, file=log)

    def other_ranks():
        ours = [None] * dist.get_world_size()
        dist.all_gather_object(ours, os.getpid())
        return lambda: [p for p in psutil.Process().parent().children() if p.pid not in ours]

    def await_spares():
        others = other_ranks()
        while len(spares := others()) < 2:
            time.sleep(0.01)
        for spare in spares:
            note(f"spare-{spare.pid}")
        dist.barrier()
        return spares

    def was_spare():
        return f"spare-{os.getpid()}" in pathlib.Path("log").read_text().split()
"""


@pytest.mark.parametrize(
    ("device", "is_leased", "is_under_torchrun", "expected"),
    [
        (Device("cpu"), False, False, True),
        (Device("cpu"), False, True, False),
        (Device("sim", 4, simulated=True), False, False, True),
        (Device("sim", 4, simulated=True), True, False, False),
        (Device("cuda", 8), False, False, False),
        (Device("shared"), False, False, False),
        (Device("toy", 2, torch_type="cpu"), False, False, False),
    ],
)
def test_where_worlds_may_overlap(device, is_leased, is_under_torchrun, expected):
    assert may_overlap(device, is_leased, is_under_torchrun) == expected


def test_a_spare_serves_once_the_last_world_has_ended(project, two_ranks):
    project.write(
        helpers=HELPERS,
        test_it="""
            import atexit, os, time, pytest, torch
            from helpers import *

            def test_first(world):
                await_spares()
                note(f"drawn{world.rank}-{torch.rand(1).item()}")
                atexit.register(lambda: (time.sleep(0.1), note(f"ended{world.rank}")))

            def test_second(world):
                assert was_spare()
                log = open("log").read().split()
                assert {"ended0", "ended1", f"drawn{world.rank}-{torch.rand(1).item()}"} <= {*log}
                spare = await_spares()[-1]
                if world.rank == 0:
                    spare.kill()
                    spare.wait()

            def test_after_its_spare_has_died(world):
                assert not was_spare()
        """,
    )
    run = project.run(*two_ranks, "--dist-isolate")
    assert run.status == 0 and "3 passed in" in run.output


def test_a_crash_at_exit_stops_the_run_there_and_the_spare_leaves_no_trace(project):
    project.write(
        helpers=HELPERS,
        conftest="""
            import os
            from helpers import note

            def pytest_runtest_setup(item):
                note(item.name)
        """,
        test_it="""
            import atexit, os
            from helpers import *

            def test_first(world):
                await_spares()
                if world.rank == 1:
                    atexit.register(os._exit, 3)

            def test_second(world): pass
        """,
    )
    run = project.run(*ON_CPU, "-x", "--basetemp=base")
    assert run.outcomes == {"test_first": "error"}
    assert "rank 1 died while shutting down: exit status 3" in run.output
    assert "test_second" not in (project.folder / "log").read_text()
    assert not list((project.folder / "base").glob("world2*"))


def test_a_spare_that_lacks_a_slow_import_is_not_used(project):
    project.write(
        helpers=HELPERS,
        test_it="""
            import sys
            from helpers import *

            # The inner run's server has imported the others already.
            MODULE = "torch.distributed.pipelining"

            def test_first(world):
                assert MODULE not in sys.modules
                await_spares()
                __import__(MODULE)

            def test_second(world):
                assert MODULE in sys.modules and not was_spare()
        """,
    )
    assert project.run(*ON_CPU).status == 0


@pytest.mark.parametrize(
    ("hook", "options"),
    [
        ("pytest_distparallel_rank_setup(): pass", ()),
        ("pytest_distparallel_rank_environment(): pass", ()),
        ("pytest_distparallel_device(): return Device('toy', 2, 'gloo', torch_type='cpu')", ()),
        ("no_hook(): pass", ("--dist-timeout=5",)),
    ],
    ids=["setup", "environment", "real-device", "short-limit"],
)
def test_no_world_starts_beside_a_test_that_it_could_disturb(project, hook, options):
    project.write(
        helpers=HELPERS,
        conftest=f"from pytest_distparallel import Device\ndef {hook}",
        test_it="""
            import time
            from helpers import *

            def test_first(world):
                others = other_ranks()
                time.sleep(0.2)
                assert not others()

            def test_second(world): pass
        """,
    )
    device = "toy" if "toy" in hook else "cpu"
    assert project.run(f"--dist-device={device}", *ISOLATED, *options).status == 0


def test_ranks_that_have_failed_are_replaced_while_they_tear_down(project):
    project.write(
        helpers=HELPERS,
        test_it="""
            import pytest
            from helpers import *

            @pytest.fixture(scope="session")
            def lasting():
                yield
                await_spares()

            def test_in_the_same_window(world): pass

            def test_failure(world, lasting):
                assert False

            @pytest.mark.parametrize("number", range(3))
            def test_in_the_next_window(world, number):
                assert was_spare()
        """,
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=2")
    assert list(run.outcomes.values()) == ["passed", "failed", *["passed"] * 3]


@pytest.mark.slow
def test_a_series_of_launches_has_spares(project):
    project.write(
        helpers=HELPERS,
        test_it="""
            import os, pytest, torch.multiprocessing as mp
            from helpers import *

            def worker(rank, index, folder):
                assert os.environ["INDEX"] == str(index)
                dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
                if index == 1:
                    others = other_ranks()
                    # Besides the two templates.
                    while len(processes := others()) < 4:
                        time.sleep(0.01)
                    for process in processes:
                        note(f"spare-{process.pid}")
                    dist.barrier()
                assert index < 2 or was_spare()

            @pytest.mark.parametrize("index", range(3))
            def test_it(index, tmp_path, monkeypatch):
                monkeypatch.setenv("INDEX", str(index))
                mp.spawn(worker, args=(index, tmp_path), nprocs=2)
        """,
    )
    run = project.run("--dist-device=cpu", "--dist-adopt", env=TWO_TEMPLATES)
    assert run.status == 0 and "3 tests adopted" in run.output
