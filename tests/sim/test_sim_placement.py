"""Which ranks hold which devices, on the simulated accelerator; and that reports say it is one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from inner_run import PATIENCE
from needs import needs_sim

from pytest_distparallel.results import report

pytestmark = needs_sim

SIM, SHARE = "--dist-device=sim", "--dist-share-devices"
NOTICE = "sim is a simulated device: no result here is from real hardware"
ALL_REDUCE = """
    import os, pytest, torch, torch.distributed as dist

    def test_all_reduce(world):
        assert world.device.index == world.local_rank == int(os.environ["LOCAL_RANK"])
        x = torch.zeros(torch.sim.device_count(), device=world.device)
        x[world.device.index] = 1
        dist.all_reduce(x)
        print("ranks on each device:", x.int().tolist())
"""


@pytest.mark.parametrize(
    ("visible", "options", "header", "loads"),
    [
        ("3", [], "world size 4 sharing 1 device,", [4]),
        ("5,2", ["--dist-world-size=3"], "world size 3 sharing 2 devices,", [2, 1]),
        ("0,1", ["--dist-world-size=2"], "world size 2, start", [1, 1]),
    ],
)
def test_ranks_share_devices_evenly(project, visible, options, header, loads):
    project.write(test_it=ALL_REDUCE)
    run = project.run(SIM, SHARE, *options, "--dist-strict", env={"SIM_VISIBLE_DEVICES": visible})
    assert run.status == 0 and header in run.output
    assert f"ranks on each device: {loads}" in run.cases["test_all_reduce"].output


def test_sharing_has_to_be_asked_for(project):
    project.write(test_it=ALL_REDUCE)
    run = project.run(SIM, "--dist-world-size=3", env={"SIM_VISIBLE_DEVICES": "0,1"})
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "3 ranks need 3 sim devices, and 2 are visible" in run.output and SHARE in run.output


def test_gloo_serves_the_cpu_beside_simccl_but_not_the_device(project):
    project.write(test_it=ALL_REDUCE + "        dist.all_reduce(x.cpu())")
    options = (SIM, "--dist-world-size=2")
    assert project.run(*options, "--dist-backend=cpu:gloo,sim:simccl").status == 0
    run = project.run(*options, "--dist-backend=gloo")
    assert run.status == pytest.ExitCode.USAGE_ERROR and "gloo cannot move" in run.output


def test_ranks_leave_their_devices_before_others_take_them(project):
    project.write(
        # As on a real device, no world is then started ahead.
        conftest="def pytest_distparallel_rank_setup(): pass",
        test_it="""
            import psutil, pytest

            @pytest.fixture(scope="module")
            def noted(world):
                yield
                with open("torn-down", "a") as file:
                    file.write(str(world.size))

            @pytest.mark.world(1, 3, 2)
            def test_sizes(world, noted):
                assert len(psutil.Process().parent().children()) == world.size

            @pytest.mark.world(2, isolate=True)
            def test_isolated(world):
                assert len(psutil.Process().parent().children()) == world.size
        """,
    )
    assert list(project.run(SIM).outcomes.values()) == ["passed"] * 4
    assert (project.folder / "torn-down").read_text() == "133322"


def test_xdist_workers_lease_different_devices(project):
    project.write(
        test_it="""
            import os, pathlib, time, pytest, torch, torch.distributed as dist

            @pytest.mark.parametrize("index", range(2))
            def test_it(world, index):
                assert torch.sim.device_count() == 2
                dist.barrier()
                pathlib.Path("held-" + os.environ["SIM_VISIBLE_DEVICES"]).touch()
                while len(list(pathlib.Path().glob("held-*"))) < 2:
                    time.sleep(0.05)
        """
    )
    run = project.run("-p", "xdist", "-n2", SIM, "--dist-world-size=2")
    assert run.status == 0 and NOTICE in run.output
    held = [path.name[5:].split(",") for path in project.folder.glob("held-*")]
    assert len({*held[0], *held[1]}) == 4


def test_a_device_tensor_made_at_import_has_the_ranks_spawned(project):
    project.write(
        conftest="import torch; ONE = torch.ones(1, device='sim')",
        test_it="from conftest import ONE\ndef test_it(world): assert ONE.item() == 1",
    )
    run = project.run(SIM, "--dist-world-size=1")
    assert run.status == 0 and "because collection initialised the sim driver" in run.output


def test_ordinary_tests_on_the_simulated_device_are_labelled_too(project):
    project.write(test_it="import torch\ndef test_it(): assert torch.ones(1, device='sim') == 1")
    run = project.run(SIM, "--dist-report=r.json", "-qq")
    assert run.status == 0 and NOTICE in run.output
    assert '<property name="dist_simulated" value="true"' in run.junit.read_text()
    assert "simulated" in report.load(project.folder / "r.json").setting


def test_every_report_says_that_the_device_is_simulated(project):
    def command(*words):
        full = [Path(sys.executable).with_name("distparallel"), *words]
        options = {"capture_output": True, "text": True, "check": True, "timeout": PATIENCE}
        return subprocess.run(full, cwd=project.folder, **options).stdout

    project.write(test_it=ALL_REDUCE)
    run = project.run(SIM, "--dist-world-size=2", "--dist-report=r.json", "-qq")
    assert run.output.count(NOTICE) == 2
    assert '<property name="dist_simulated" value="true"' in run.junit.read_text()
    assert json.loads((project.folder / "r.json").read_text())["environment"]["simulated"] is True
    assert "sim (simulated), simccl" in command("matrix", "r.json")
    assert "sim (simulated), simccl" in (project.folder / "matrix.html").read_text()
    assert "new: sim (simulated)" in command("compare", "r.json", "r.json")
    assert NOTICE in command("doctor", SIM, "--dist-world-size=1").splitlines()[-1]
