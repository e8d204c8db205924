"""Which template each rank comes from, and so which hash order it has."""

import pytest
from inner_run import TWO_TEMPLATES

from pytest_distparallel.controller.plan import Kind
from pytest_distparallel.controller.start_method import StartMethod, Templates, choose_start_method
from pytest_distparallel.launch.fork_safety import NO_FORKS_HERE
from pytest_distparallel.protocol.specs import Hazards

CPU = "--dist-device=cpu"


@pytest.mark.parametrize(
    ("hazards", "name"),
    [
        (Hazards(), "fork"),
        (Hazards(by_rank="why"), "forkserver"),
        (Hazards(needs_new_process="why"), "forkserver"),
        (Hazards(unworkable="why", needs_new_process="posed"), "spawn"),
        (Hazards(owned="why", by_rank="read"), "spawn"),
    ],
)
def test_auto(hazards, name):
    assert choose_start_method(None, hazards) == StartMethod(
        name, None if name == "fork" else "why"
    )


def test_forced():
    assert choose_start_method("forkserver", Hazards(by_rank="read")).warning is None
    assert "although read" in choose_start_method("fork", Hazards(by_rank="read")).warning
    assert "although thread" in choose_start_method("forkserver", Hazards(owned="thread")).warning
    for wanted, hazards in (
        ("fork", Hazards(needs_new_process="posed")),
        ("forkserver", Hazards(unworkable="driver")),
        ("forkserver", Hazards(owned=NO_FORKS_HERE)),
    ):
        with pytest.raises(pytest.UsageError, match="use spawn or auto"):
            choose_start_method(wanted, hazards)


@pytest.mark.parametrize("is_worker", [False, True])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_neighbours_in_every_dimension_differ_in_hash_seed(method, is_worker):
    kind = Kind(16, is_worker=is_worker)
    sources = [Templates(StartMethod(method)).source(kind, rank) for rank in range(16)]
    assert all(sources[rank] != sources[rank ^ 1 << bit] for rank in range(16) for bit in range(4))
    assert len(set(sources)) == (2 if method == "fork" else 16)
    alike = Templates(StartMethod(method), users_hash_seed=7, sets_hash_seeds=False)
    assert {alike.source(kind, rank) for rank in range(16)} == {(method, None)}


def test_workers_are_forked_whatever_the_suites_collection_did():
    worker = Kind(2, is_worker=True)
    assert Templates(StartMethod("spawn", "a thread")).source(worker, 0)[0] == "fork"
    assert Templates(StartMethod("spawn", NO_FORKS_HERE)).source(worker, 0)[0] == "spawn"


ORDERS = """
    import os, pytest, torch.distributed as dist

    open("imports", "a").write("x")

    def orders():
        dist.all_gather_object(found := [None] * dist.get_world_size(), hash("text"))
        return [found.index(each) for each in found]

    @pytest.mark.world(4, isolate=True)
    @pytest.mark.parametrize("turn", range(2))
    def test_four(turn):
        assert orders() == EXPECTED
        assert os.environ.get("PYTHONHASHSEED") == SEED

    @pytest.mark.world(2)
    @pytest.mark.parametrize("value", [os.getpid(), [os.getpid()]])
    def test_by_chance(world, value):
        world.assert_same(str(value))
        assert orders() == [0, 0]
"""


@pytest.mark.parametrize(
    ("seed", "options", "expected"),
    [(None, [], [0, 1, 1, 0]), ("1", [], [0] * 4), (None, ["--dist-start-method=fork"], [0] * 4)],
)
def test_two_templates_serve_all_ranks_unless_one_is_asked_for(project, seed, options, expected):
    project.write(test_it=f"    EXPECTED, SEED = {expected}, {seed!r}\n{ORDERS}")
    run = project.run(CPU, *options, env={"PYTHONHASHSEED": seed})
    assert list(run.outcomes.values()) == ["passed"] * 4
    assert len((project.folder / "imports").read_text()) == len(set(expected))
    said = "all ranks of 2 tests are forks of the pytest process, with one hash order, because"
    assert (said in run.output) == (1 in expected)


def test_a_suite_that_can_be_collected_only_once_keeps_working(project):
    project.write(test_it="import os\nos.mkdir('once')\ndef test_it(world): pass")
    run = project.run(CPU, "--dist-world-size=2", env=TWO_TEMPLATES)
    assert run.outcomes == {"test_it": "passed"}
    assert "a second process cannot collect the suite: FileExistsError" in run.output


@pytest.mark.slow
def test_what_a_module_draws_as_it_loads_is_each_ranks_own(project):
    project.write(
        test_it="""
            import torch, torch.distributed as dist
            WEIGHT = torch.rand(1).item()

            def test_it(world):
                dist.all_gather_object(found := [None] * 2, (WEIGHT, torch.rand(1).item()))
                assert len({*found[0], *found[1]}) == 4
        """
    )
    run = project.run(CPU, "--dist-world-size=2")
    assert run.outcomes == {"test_it": "passed"}
    assert "because collection drew from torch's unseeded generator" in run.output


def test_what_a_standard_module_draws_as_it_loads_allows_the_quick_start(project):
    project.write(test_it="import multiprocessing\ndef test_it(world): pass")
    run = project.run(CPU, "--dist-world-size=2", new_interpreter=True)
    assert run.status == 0 and "start method fork," in run.output


def test_an_id_that_is_drawn_by_chance_keeps_working(project):
    project.write(
        test_it="""
            import uuid, pytest

            @pytest.mark.parametrize("value", [uuid.uuid4().hex])
            def test_it(world, value):
                world.assert_same(value)
        """
    )
    run = project.run(CPU, "--dist-world-size=2")
    assert list(run.outcomes.values()) == ["passed"]
    assert "all ranks of 1 test are forks of the pytest process" in run.output


def test_ranks_differ_in_hash_order_under_dist_all(project):
    project.write(
        test_it="""
            def test_it():
                open(f"hash{hash('text')}", "w").close()
        """
    )
    assert project.run(CPU, "--dist-all", "--dist-world-size=2", env=TWO_TEMPLATES).status == 0
    assert len(list(project.folder.glob("hash*"))) == 2
