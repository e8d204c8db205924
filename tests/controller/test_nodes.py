"""One machine's ranks as several nodes: the decisions, and then real ranks."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from inner_run import EXHAUSTIVE, TWO_TEMPLATES
from needs import needs_sim

from pytest_distparallel.controller import nodes
from pytest_distparallel.controller.new_ranks import Placement
from pytest_distparallel.controller.plan import Kind, plan_for
from pytest_distparallel.controller.start_method import StartMethod, Templates
from pytest_distparallel.devices import Device, DeviceError, Survey, select
from pytest_distparallel.options import Demand, MarkerError, Options
from pytest_distparallel.results import report

MASK = "CUDA_VISIBLE_DEVICES"
world = pytest.mark.world


def cpu(size=None):
    return select(Survey("2.13.0", None, {"gloo": ["cpu"]}, {}), None, None, size)


def gpus(count, size=None, share=False, variable=MASK):
    device = Device("cuda", count, visibility_variable=variable)
    survey = Survey("2.13.0", device, {"nccl": ["cuda"]}, {"cuda": "nccl"})
    return select(survey, "cuda", None, size, share=share)


def plan(marker, selection, machines=(), **options):
    return plan_for(Demand.from_marker(marker.mark), selection, Options(**options), machines)


@pytest.mark.parametrize(
    ("marker", "selection", "option", "expected"),
    [
        (world(), cpu(), None, (4, 1)),
        (world(), cpu(), 2, (4, 2)),
        (world(nodes=4), cpu(), 2, (4, 4)),
        (world(nodes=1), cpu(), 2, (4, 1)),
        (world(1), cpu(), 2, (1, 1)),
        (world(2), cpu(), 4, (2, 2)),
        (world(nodes=3), cpu(), None, (3, 3)),
        (world(nodes=6), cpu(), None, (6, 6)),
        (world(min_size=5), cpu(), 2, (6, 2)),
        (world(nodes=3), gpus(8), None, (6, 3)),
        (world(nodes=2), gpus(1, share=True), None, (2, 2)),
    ],
)
def test_size_and_nodes(marker, selection, option, expected):
    planned = plan(marker, selection, nodes=option)
    assert (planned.kind.size, planned.kind.nodes, planned.skip) == (*expected, None)


@pytest.mark.parametrize(
    ("marker", "selection", "reason"),
    [
        (world(3), cpu(), "has 3 ranks, which do not divide into 2 nodes"),
        (world(), gpus(1), "needs 2 ranks for 2 nodes, and only 1 can run here"),
        (world(4), gpus(1, share=True), "needs 2 cuda devices for each node, and 1 is visible"),
    ],
)
def test_a_test_that_cannot_have_its_nodes(marker, selection, reason):
    assert plan(marker, selection, nodes=2).skip == reason
    assert plan(marker, selection, nodes=2, strict=True).error.startswith(reason)


def test_a_device_that_cannot_be_hidden_is_unsupported():
    skip = plan(world(nodes=2), gpus(2, variable=None), strict=True).skip
    assert skip.startswith("unsupported: cuda has no visibility_variable")


def test_real_machines_are_the_nodes_of_a_world_that_spans_them():
    machines = [0, 0, 1, 1]
    assert plan(world(nodes=2), cpu(4), machines) == plan(world(), cpu(4), machines)
    assert plan(world(nodes=2), cpu(3), machines[:3]) == plan(world(), cpu(3), machines[:3])
    assert plan(world(2, nodes=2), cpu(4), machines).kind.nodes == 2
    for wanted in (1, 4):
        assert "4 ranks are on 2 machines" in plan(world(nodes=wanted), cpu(4), machines).skip


@pytest.mark.parametrize(
    ("marker", "error"),
    [
        *((world(nodes=n), f"nodes={n!r}: give a number") for n in (0, -1, "2", True, 2.0, 257)),
        (world(2, 3, nodes=2), "size 3 and for nodes=2"),
        (world(2, nodes=4), "size 2 and for nodes=4"),
    ],
)
def test_bad_marker(marker, error):
    with pytest.raises(MarkerError, match=error):
        Demand.from_marker(marker.mark)


def test_the_runs_size_fits_its_nodes_or_the_run_is_refused():
    assert nodes.fit_run(gpus(8), 3, is_size_given=False).world_size == 6
    for selection, error in [
        (gpus(1), "each node needs a cuda device, and only 1 .* --dist-share-devices"),
        (gpus(1, 4, share=True), "needs 2 cuda devices for each node, and 1 is visible"),
        (gpus(2, variable=None), "=2: cuda has no visibility_variable"),
        (cpu(3), "has 3 ranks, which do not divide"),
    ]:
        with pytest.raises(DeviceError, match=error):
            nodes.fit_run(selection, 2, is_size_given=selection.world_size > 2)


@pytest.mark.parametrize(
    ("selection", "users", "leased", "masks", "hosts"),
    [
        (gpus(8), "", None, ("0,1", "2,3"), 2),
        (gpus(4), "7,5,GPU-a,3", None, ("7,5", "GPU-a,3"), 2),
        (gpus(6), "9,8,7,6,5,4", [0, 2, 3, 5], ("9,7", "6,4"), 2),
        (gpus(3, share=True), "", None, ("0,1", "2,0"), 4),
    ],
)
def test_real_gpus_are_split(pytestconfig, monkeypatch, selection, users, leased, masks, hosts):
    monkeypatch.setenv(MASK, users)
    templates = Templates(StartMethod("fork"))
    placement = Placement(pytestconfig, Options(), selection, Path("base"), templates)
    specs = placement.specs(1, Kind(4, nodes=2), [0] * 4, leased)
    assert [(s.node, s.variables[MASK], s.device_index) for s in specs] == [
        (node, masks[node], index) for node in (0, 1) for index in (0, 1)
    ]
    assert len({spec.variables["NCCL_HOSTID"] for spec in specs}) == hosts


def test_only_ranks_on_nodes_collect_again():
    templates = Templates(StartMethod("fork"))
    counted = replace(templates, collects_on_each_node=True)
    assert templates.source(Kind(2, nodes=2), 0)[0] == counted.source(Kind(2), 0)[0] == "fork"
    assert counted.source(Kind(2, nodes=2), 0)[0] == "forkserver"


@pytest.mark.parametrize(
    ("device", "method"),
    [
        ("cpu", "fork"),
        pytest.param("sim", "fork", marks=needs_sim),
        pytest.param("sim:cuda", "fork", marks=needs_sim),
        pytest.param("sim:xpu", "forkserver", marks=[needs_sim, *EXHAUSTIVE]),
        pytest.param("cpu", "spawn", marks=EXHAUSTIVE),
    ],
)
def test_on_real_ranks(project, device, method):
    project.copy("nodes")
    options = f"--dist-device={device}", f"--dist-start-method={method}", "--dist-report=r.json"
    run = project.run("--dist-world-size=4", "--dist-nodes=2", *options)
    on_cpu = device == "cpu"
    assert {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"} == {
        "test_faulty_folder": "failed",
        "test_faulty_device": "skipped" if on_cpu else "failed",
        "test_the_marker_wins": "failed",
        "test_odd_size": "skipped",
    } | ({"test_fsdp1_finds_the_nodes": "skipped"} if on_cpu else {})
    for name in ["test_faulty_folder", "test_faulty_device"][: 1 if on_cpu else 2]:
        assert run.cases[name].text.strip().splitlines()[-3:] == [
            "The ranks were laid out as 2 nodes, each with "
            f"{'' if on_cpu else '2 devices and '}its own dist_node_tmp_path:",
            "  node 0 has ranks 0, 1",
            "  node 1 has ranks 2, 3; ranks 2, 3 failed, with LOCAL_RANK 0, 1",
        ]
    unsplit = run.cases["test_the_marker_wins"]
    assert "rank 1: AssertionError: on one node" in unsplit.message
    assert "laid out" not in unsplit.text

    assert "world size 4 laid out as 2 nodes, start" in run.output
    assert '<property name="dist_nodes" value="2"' in run.junit.read_text()
    file = project.folder / "r.json"
    assert report.load(file).setting.endswith("4 ranks laid out as 2 nodes")
    older = json.loads(file.read_text())
    del older["environment"]["nodes"]
    file.write_text(json.dumps(older))
    assert report.load(file).setting.endswith("4 ranks")


@needs_sim
def test_a_count_of_devices_at_import_is_the_nodes(project):
    project.write(
        test_it="""
            import os, pytest, torch
            COUNT = torch.sim.device_count()

            @pytest.mark.world(2, nodes=2)
            def test_on_nodes(world):
                assert (COUNT, os.environ["SIM_VISIBLE_DEVICES"]) == (1, "53"[world.node])

            @pytest.mark.world(2)
            def test_on_one():
                assert COUNT == 3
        """
    )
    run = project.run("--dist-device=sim", env={"SIM_VISIBLE_DEVICES": "5,3,1"})
    assert list(run.outcomes.values()) == ["passed"] * 2
    assert "fork servers because test_it.py:3 looks at the devices" in run.output


@pytest.mark.slow
def test_a_suite_for_torchrun_has_its_node_at_import(project):
    project.write(
        test_it="""
            import os, pytest
            NAMES = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"
            PLACE = [os.environ[name] for name in NAMES]

            @pytest.mark.parametrize("local_size", PLACE[1:2])
            def test_it(local_size):
                assert PLACE == ["0", "1", os.environ["RANK"], "2"]
        """
    )
    options = "--dist-device=cpu", "--dist-world-size=2", "--dist-nodes=2", "--dist-all"
    assert project.run(*options, env=TWO_TEMPLATES).outcomes == {"test_it[1]": "passed"}


@pytest.mark.slow
def test_adopted_workers_stay_on_one_node(project):
    project.write(
        test_it="""
            import torch

            def work(rank):
                pass

            def test_it():
                torch.multiprocessing.spawn(work, nprocs=3)
        """
    )
    run = project.run("--dist-device=cpu", "--dist-nodes=2", "--dist-adopt")
    assert run.outcomes == {"test_it": "passed"}
    assert "adopted workers stay on one node" in run.output


@pytest.mark.slow
def test_torchruns_one_machine_is_laid_out(project):
    project.write(
        test_it="""
            import os
            LOCAL_RANK = os.environ["LOCAL_RANK"]

            def test_it(world):
                assert (world.node, world.local_rank, LOCAL_RANK) == (world.rank, 0, "0")
        """
    )
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    run = project.run("--dist-device=cpu", "--dist-nodes=2", launcher=launcher)
    assert run.outcomes == {"test_it": "passed"}
