"""Under pytest-xdist each test runs once, on its worker's own ranks and devices."""

import itertools
import json

import pytest
from inner_run import each_start_method

XDIST = ("-p", "xdist")
TOY_DEVICES = """
    from pytest_distparallel import Device

    def pytest_distparallel_device():
        return Device("toy", 4, "gloo", torch_type="cpu", visibility_variable="TOY_DEVICES")
"""


@each_start_method
def test_each_test_runs_once_on_its_workers_ranks(project, method):
    project.write(
        test_it="""
            import os, pytest, torch.distributed as dist

            @pytest.mark.parametrize("index", range(6))
            def test_it(world, index, worker_id):
                assert worker_id == os.environ["PYTEST_XDIST_WORKER"]
                dist.barrier()
                with open("ran", "a") as file:
                    print(index, world.rank, os.environ["MASTER_PORT"], file=file)

            def test_crash(world):
                if world.rank == 1:
                    os.abort()
        """
    )
    options = ["--dist-device=cpu", "--dist-world-size=2", f"--dist-start-method={method}"]
    run = project.run(*XDIST, "-n2", *options)
    ran = [line.split() for line in (project.folder / "ran").read_text().splitlines()]
    assert sorted((int(i), int(r)) for i, r, _ in ran) == list(itertools.product(range(6), (0, 1)))
    assert len({port for _, _, port in ran}) >= 2
    assert sorted(run.outcomes.values()) == ["failed"] + ["passed"] * 6
    assert "test_crash - rank 1 died: SIGABRT" in run.output
    assert run.output.count("distparallel: device cpu, backend gloo, world size 2") == 1


def test_a_usage_error_in_the_workers_is_one_usage_error(project):
    project.write(test_it="def test_it(world): pass")
    run = project.run(*XDIST, "-n2", "--dist-device=abacus")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert run.output.count("--dist-device=abacus: ") == 1


def test_workers_lease_disjoint_devices_and_wait_for_them_free_of_charge(project):
    project.write(
        conftest=TOY_DEVICES,
        test_it="""
            import json, os, pathlib, time, pytest

            @pytest.mark.parametrize("index", range(3))
            def test_it(world, index, worker_id):
                start = time.time()
                if world.rank == 0:
                    pathlib.Path(f"started-{worker_id}").touch()
                while len(list(pathlib.Path().glob("started-*"))) < 2:
                    time.sleep(0.05)
                time.sleep(0.5)
                if world.rank == 0:
                    with open("held", "a") as file:
                        devices = os.environ["TOY_DEVICES"].split(",")
                        print(json.dumps([start, time.time(), devices, worker_id]), file=file)
        """,
    )
    run = project.run(*XDIST, "-n3", "--dist-world-size=2")
    assert run.status == 0
    held = [json.loads(line) for line in (project.folder / "held").read_text().splitlines()]
    assert len({worker for *_, worker in held}) == 3
    together = [
        (first[2], second[2])
        for first, second in itertools.combinations(held, 2)
        if first[0] < second[1] and second[0] < first[1]
    ]
    assert together
    assert all(len(set(first + second)) == 4 for first, second in together)


def test_waiting_for_devices_is_not_charged_and_a_dead_worker_loses_them(project):
    project.write(
        conftest=TOY_DEVICES.replace("4", "1"),
        test_holder="""
            import os, pathlib, time, psutil
            WORKER = os.getpid()

            def test_holds_then_dies(world):
                pathlib.Path("holding").touch()
                time.sleep(4)
                psutil.Process(WORKER).kill()
                time.sleep(1000)
        """,
        test_waiter="""
            import pathlib, time, pytest

            def test_lets_the_holder_go_first():
                while not pathlib.Path("holding").exists():
                    time.sleep(0.05)

            @pytest.mark.world(timeout=3)
            def test_waits():
                pass
        """,
    )
    run = project.run(*XDIST, "-n2", "--dist=loadfile", "--max-worker-restart=0", "-v")
    assert run.outcomes["test_waits"] == "passed"
    assert "crashed while running 'test_holder.py::test_holds_then_dies'" in run.output
