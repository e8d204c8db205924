"""Correct tests in which a rank needs one that is held, in ways that no call shows."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def test_polls_a_file(world, dist_tmp_path):
    if world.rank == 0:
        (dist_tmp_path / "ready").touch()
    while not (dist_tmp_path / "ready").exists():
        time.sleep(0.01)


def test_spins_on_a_work(world):
    work = dist.all_reduce(torch.ones(1, device=world.device), async_op=True)
    while world.rank and not work.is_completed():
        pass
    work.wait()


def test_joins_a_thread_that_calls(world):
    if world.rank == 0:
        dist.barrier()
    else:
        (thread := threading.Thread(target=dist.barrier)).start()
        thread.join()


def test_a_timeout_runs_out_in_the_first_run(world, dist_tmp_path):
    """As a hold could make it, but with no timing."""
    with open(f"runs{world.rank}", "a") as file:
        is_first = not file.tell()
        file.write("x")
    group = dist.new_group(backend="gloo")
    while is_first and world.rank == 0 and not (dist_tmp_path / "gave up").exists():
        time.sleep(0.01)
    try:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        work.wait(timedelta(seconds=0.001 if is_first else 100))
    finally:
        (dist_tmp_path / "gave up").touch()


def test_ring(world):
    sent, received = torch.ones(2, 1, device=world.device)
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for _ in range(5):
        batch = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert received.item() == 1


@pytest.mark.world(may_die=[1])
def test_a_rank_dies(world):
    dist.barrier()
    if world.rank == 1:
        os._exit(0)
