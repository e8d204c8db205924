"""Races on files, each with a twin that has its barrier. A comment marks the lines to be named."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist

twins = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "twin"])


def barrier_unless(faulty):
    if not faulty:
        dist.barrier()


@twins
def test_load_after_many_calls(world, dist_tmp_path, faulty):
    for _ in range(100):
        dist.all_reduce(total := torch.ones(1, device=world.device))  # waits
        total.item()
    if world.rank == 0:
        torch.save(torch.ones(2), dist_tmp_path / "model.pt")  # at fault
    barrier_unless(faulty)
    torch.load(dist_tmp_path / "model.pt")  # at fault


@pytest.fixture
def vocabulary(world, dist_tmp_path, faulty):
    if world.rank == world.size - 1:
        (dist_tmp_path / "words").write_text("a b")
    barrier_unless(faulty)
    return dist_tmp_path / "words"


@twins
def test_the_last_rank_writes_in_a_fixture(world, vocabulary):
    assert vocabulary.read_text() == "a b"  # at fault


@twins
def test_stale_file_that_fails_later_on_every_rank(world, dist_tmp_path, faulty):
    for step in "12":
        if world.rank == 0:
            (dist_tmp_path / "step").write_text(step)  # at fault
        barrier_unless(faulty and step == "2")
        seen = int((dist_tmp_path / "step").read_text())  # at fault
        dist.barrier()
    dist.all_reduce(least := torch.tensor(seen, device=world.device), dist.ReduceOp.MIN)
    assert least.item() == 2


@twins
def test_removed_while_others_read(world, dist_tmp_path, faulty):
    if world.rank == 0:
        (dist_tmp_path / "old").mkdir()
        (dist_tmp_path / "old" / "shard").write_text("x")
    dist.barrier()
    (dist_tmp_path / "old" / "shard").read_text()  # at fault
    barrier_unless(faulty)
    if world.rank == 0:
        shutil.rmtree(dist_tmp_path / "old")  # at fault


@twins
def test_each_makes_the_folder_if_it_is_missing(world, dist_tmp_path, faulty):
    if not os.path.exists(dist_tmp_path / "logs"):
        os.makedirs(dist_tmp_path / "logs", exist_ok=not faulty)  # at fault


@twins
def test_each_renames_one_temporary_file(world, dist_tmp_path, faulty):
    for number in range(70):
        (dist_tmp_path / f"shard{world.rank}-{number}").touch()
    (temporary := dist_tmp_path / f"index{0 if faulty else world.rank}.tmp").touch()
    temporary.replace(dist_tmp_path / "index")  # at fault


@twins
def test_key_set_before_the_file(world, dist_tmp_path, faulty):
    store = dist.FileStore(str(dist_tmp_path / "store"))
    if world.rank == 0:
        store.set("saved" if faulty else "saving", "")  # waits
        (dist_tmp_path / "index").write_text("x")  # at fault
        store.set("saved", "")
    store.wait(["saved"])
    (dist_tmp_path / "index").read_text()  # at fault


@twins
def test_barrier_of_the_wrong_group(world, dist_tmp_path, faulty):
    others = dist.new_group(list(range(1, world.size)))
    if world.rank == 0:
        (dist_tmp_path / "index").write_text("x")  # at fault
    if world.rank or not faulty:
        dist.barrier(others if faulty else None)
    (dist_tmp_path / "index").read_text()  # at fault


@twins
def test_call_that_the_host_does_not_wait_for(world, dist_tmp_path, faulty):
    # A group's first call may block the host as it connects.
    dist.barrier()
    if world.rank == 0:
        (dist_tmp_path / "index").write_text("x")  # at fault
    token = torch.ones(1, device=world.device)
    work = dist.all_reduce(token, async_op=True)
    if world.device.type != "cpu" or not faulty:
        work.wait()
    if not faulty:
        token.item()
    (dist_tmp_path / "index").read_text()  # at fault
    work.wait()
