"""The flight recorder keeps enough of the latest collectives to find the rank that is behind."""

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel.suites.debug.internals import flight_records

CAPACITY = 8

# The recorder reads its capacity once, before the first group, and not every torch turns it on.
pytestmark = pytest.mark.world(init_process_group=False)


@pytest.fixture(autouse=True)
def recording(world, monkeypatch):
    world.require("flight_recorder")
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", str(CAPACITY))
    dist.init_process_group(world.backend)
    yield
    dist.destroy_process_group()


def test_each_group_numbers_its_own_collectives(world):
    other = dist.new_group(group_desc="other")
    x = torch.ones(2, 3, device=world.device)
    y = torch.full((5,), world.rank, device=world.device)

    dist.all_reduce(x)
    dist.broadcast(y, world.size - 1, group=other)
    dist.all_reduce(y)

    records = flight_records(world.device)
    operations = [record["profiling_name"].partition(":")[2] for record in records]
    assert operations == ["all_reduce", "broadcast", "all_reduce"]
    assert [record["process_group"][1] for record in records] == [
        "default_pg",
        "other",
        "default_pg",
    ]
    assert [record["collective_seq_id"] for record in records] == [1, 1, 2]
    assert [record["input_sizes"] for record in records] == [[[2, 3]], [[5]], [[5]]]
    assert [record["input_dtypes"] for record in records] == [["Float"], ["Long"], ["Long"]]
    assert (x.unique().item(), y.unique().item()) == (world.size, world.size * (world.size - 1))


def test_the_rank_that_has_not_joined_is_one_behind(world, several_ranks, dist_tmp_path):
    board = dist.FileStore(str(dist_tmp_path / "board"))
    x, late = torch.ones(3, device=world.device), world.size - 1
    dist.all_reduce(x)

    work = None if world.rank == late else dist.all_reduce(x, async_op=True)
    latest = flight_records(world.device)[-1]
    board.set(str(world.rank), str(latest["collective_seq_id"]))
    reached = [int(board.get(str(rank))) for rank in range(world.size)]
    (work or dist.all_reduce(x, async_op=True)).wait()

    assert reached == [2] * late + [1]
    assert world.rank == late or not latest["retired"]
    assert x.tolist() == [world.size**2] * 3


@pytest.mark.world(1, init_process_group=False)
def test_the_newest_records_are_kept_with_their_callers(world):
    def reduce_from_here(length):
        dist.all_reduce(torch.ones(length, device=world.device))

    lengths = range(1, CAPACITY + 4)
    for length in lengths:
        reduce_from_here(length)

    records = flight_records(world.device, stacks=True)
    assert [record["input_sizes"] for record in records] == [[[n]] for n in lengths[-CAPACITY:]]
    for record in records:
        assert "reduce_from_here" in [frame["name"] for frame in record["frames"]]
