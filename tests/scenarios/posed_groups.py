"""A group's timeout, abort and check for NaNs, on two ranks."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

GPU = torch.accelerator.current_accelerator().type
SHORT = timedelta(milliseconds=100)
# The plugin would report these hangs before the backend could.
pytestmark = pytest.mark.world(2, checks="off", isolate=True)
only_nccl = pytest.mark.skipif(GPU != "cuda", reason="XCCL has no watchdog and no abort")


@pytest.fixture
def make_group(world):
    on_host = dist.new_group(backend="gloo")

    def make(**variables):
        os.environ.update(variables)
        group = dist.new_group()
        dist.all_reduce(torch.ones(1, device=GPU), group=group)
        torch.accelerator.synchronize()
        return group

    yield make
    dist.barrier(on_host)


def shorten_timeout(group):
    if GPU == "cuda" and hasattr(distributed_c10d, "_set_pg_timeout"):
        distributed_c10d._set_pg_timeout(SHORT, group)
    else:
        group.set_timeout(SHORT)


@only_nccl
def test_the_watchdog_ends_the_device(world, make_group):
    group, x = make_group(), torch.ones(1).cuda()
    shorten_timeout(group)
    if world.rank == 0:
        dist.all_reduce(x, group=group)
        with pytest.raises(RuntimeError, match="Watchdog caught collective operation timeout"):
            x.item()


@only_nccl
def test_a_blocking_wait_raises_and_leaves_the_device(world, make_group):
    group, x = make_group(TORCH_NCCL_BLOCKING_WAIT="1"), torch.ones(1).cuda()
    shorten_timeout(group)
    if world.rank == 0:
        work = dist.all_reduce(x, group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match="timeout"):
            work.wait()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(x, group=group)
    dist.all_reduce(x)
    assert x.item() == 2


@only_nccl
def test_a_large_send_to_a_frozen_peer_times_out(world, make_group):
    group, processes = make_group(TORCH_NCCL_BLOCKING_WAIT="1"), [None, None]
    dist.all_gather_object(processes, os.getpid())
    shorten_timeout(group)
    if world.rank == 0:
        os.kill(processes[1], signal.SIGSTOP)
        try:
            with pytest.raises(dist.DistBackendError, match="timeout"):
                dist.all_reduce(torch.ones(1 << 23).cuda(), group=group)
        finally:
            os.kill(processes[1], signal.SIGCONT)
    # Over the connection in which that message was left unfinished.
    x = torch.ones(1).cuda()
    dist.all_reduce(x)
    assert x.item() == 2


@only_nccl
def test_an_abort_ends_a_call(world, make_group):
    group, x = make_group(TORCH_NCCL_ASYNC_ERROR_HANDLING="0"), torch.ones(1).cuda()
    if world.rank == 0:
        dist.all_reduce(x, group=group)
        assert not torch.cuda.current_stream().query()
    distributed_c10d._abort_process_group(group)
    dist.all_reduce(x)
    assert x.item() == 2


def test_a_nan_is_an_assert_where_that_is_asked_for(make_group):
    group = make_group(**{f"TORCH_{dist.get_backend().upper()}_NAN_CHECK": "1"})
    x = torch.full((1,), torch.nan, device=GPU)
    dist.all_reduce(x, group=group)
    x.item()


def test_a_barrier_sends_no_nan_of_its_own(make_group):
    group = make_group(**{f"TORCH_{dist.get_backend().upper()}_NAN_CHECK": "1"})
    torch.use_deterministic_algorithms(True)
    dist.barrier(group)
    assert torch.ones(1, device=GPU).item() == 1


def test_with_no_watchdog_a_late_rank_is_waited_for(world, make_group):
    variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"} if GPU == "cuda" else {}
    group, x = make_group(**variables), torch.ones(1, device=GPU)
    shorten_timeout(group)
    time.sleep(4 * SHORT.total_seconds() * world.rank)
    dist.all_reduce(x, group=group)
    assert x.item() == 2


@pytest.mark.world(2, init_process_group=False)
def test_a_world_is_made_again_over_one_store(world):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, world.rank == 0)
    for _ in range(3):
        dist.init_process_group(world.backend, store=store, rank=world.rank, world_size=2)
        x = torch.ones(1, device=GPU)
        dist.all_reduce(x)
        assert x.item() == 2
        dist.destroy_process_group()
