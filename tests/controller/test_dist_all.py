"""--dist-all runs a suite that was written for `torchrun -m pytest`, unedited."""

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
