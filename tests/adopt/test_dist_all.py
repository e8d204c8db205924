"""--dist-all runs a suite that was written for `torchrun -m pytest`, unedited."""

import re

import pytest

SUITE = """
    import os, torch, torch.distributed as dist, pytest

    RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    calls = []

    def initialise():
        if not dist.is_initialized():
            address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            dist.init_process_group("gloo", init_method=address, rank=RANK, world_size=SIZE)

    @pytest.mark.parametrize("root", range(SIZE))
    def test_own_groups(root):
        initialise()
        calls.append(root)
        group = dist.new_group()
        x = torch.tensor(RANK)
        dist.broadcast(x, root, group)
        dist.destroy_process_group(group)
        assert x == root
        torch.set_default_dtype(torch.float64)

    def test_nothing_was_reset():
        assert calls == [0, 1] and torch.get_default_dtype() == torch.float64

    def test_crash():
        if RANK == 1:
            os.abort()
        dist.barrier()

    def test_after_the_crash():
        initialise()
        dist.barrier()
"""


@pytest.mark.parametrize(
    "conftest",
    ["import os; os.environ['LOCAL_RANK']", "import torch; torch.distributed.init_process_group()"],
    ids=["reads a variable", "makes the group"],
)
def test_one_merged_result_for_each_test(project, conftest):
    project.write(conftest=conftest, test_suite=SUITE)
    run = project.run("--dist-all", "--dist-device=cpu", "--dist-world-size=2")
    assert list(run.outcomes.values()) == ["passed", "passed", "passed", "failed", "passed"]
    assert "rank 1 died: SIGABRT" in run.cases["test_crash"].text


KEPT = """
    import os, pathlib, torch, torch.distributed as dist, pytest

    RANK = int(os.environ["RANK"])
    seen = []

    @pytest.fixture(scope="module", autouse=True)
    def group():
        dist.init_process_group("gloo")
        yield
        dist.barrier()
        dist.destroy_process_group()

    @pytest.fixture(autouse=True)
    def remember(request):
        seen.append(request.node.name)

    def test_group_for_one_rank():
        dist.new_group([0])

    def test_group_that_one_rank_makes():
        if RANK == 0:
            dist.new_group([0], use_local_synchronization=True)

    def test_levels_the_count():
        if RANK == 1:
            dist.new_group([1], use_local_synchronization=True)

    def test_all_fail():
        dist.barrier()
        assert RANK < 0

    def test_one_fails_after_its_last_call():
        dist.barrier()
        assert RANK == 0

    @pytest.mark.xfail
    def test_expected():
        assert RANK < 0

    def test_on_the_same_ranks():
        total = torch.ones(1)
        dist.all_reduce(total)
        assert len(seen) == 7 and total == 2

    def test_one_fails_before_a_call():
        assert RANK == 0
        dist.all_reduce(torch.ones(1), async_op=True)

    def test_on_new_ranks():
        dist.barrier()
        assert len(seen) == 1

    def test_one_fails_before_a_group():
        assert RANK == 0
        dist.new_group([0])

    def test_on_new_ranks_again():
        dist.barrier(dist.new_group())
        assert len(seen) == 1

    @pytest.mark.flaky(reruns=1)
    def test_rerun_on_new_ranks():
        assert len(seen) == 1
"""


def test_ranks_are_kept_while_they_are_in_step(project):
    project.write(test_suite=KEPT)
    run = project.run(
        "--dist-all", "--dist-device=cpu", "--dist-world-size=2", "-p", "rerunfailures"
    )
    assert "start method forkserver" in run.output
    assert run.outcomes == {
        name: "failed" if "fail" in name else "xfailed" if "expected" in name else "passed"
        for name in re.findall(r"def (test_\w+)", KEPT)
    }
    assert run.output.count("the test failed, and left the ranks out of step") == 2


def test_ranks_draw_their_own_numbers_and_lose_nothing_as_they_exit(project):
    project.write(
        test_suite="""
        import atexit, logging.handlers, os, random
        import numpy, pytest, torch, torch.distributed as dist

        RANK, DRAWN = os.environ["RANK"], random.random()
        ran = []
        if RANK == "1":
            atexit.register(lambda: print(*ran, file=open("ran", "a"), flush=True))
        log, file = logging.getLogger("suite"), logging.FileHandler(RANK, delay=True)
        log.addHandler(logging.handlers.MemoryHandler(9, target=file))

        def of_both(value):
            dist.all_gather_object(values := [None, None], value)
            return values

        def test_unseeded():
            dist.init_process_group("gloo")
            for value in DRAWN, random.random(), numpy.random.rand(), torch.rand(9).sum().item():
                assert len(set(of_both(value))) == 2
            ran.append("test_unseeded")
            log.warning("buffered")
        """,
    )
    run = project.run("--dist-all", "--dist-device=cpu", "--dist-world-size=2")
    assert run.outcomes == {"test_unseeded": "passed"}
    assert re.search(r"rank 1 will be spawned .* test_suite.py:\d+ registers an exit", run.output)
    assert "rank 0 will be spawned" not in run.output
    assert (project.folder / "ran").read_text().split() == ["test_unseeded"]
    assert {(project.folder / rank).read_text() for rank in "01"} == {"buffered\n"}
