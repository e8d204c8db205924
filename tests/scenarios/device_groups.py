"""How simccl connects, binds and batches, which depends on the release. For three ranks."""

import pytest
import torch
import torch.distributed as dist

unbound = pytest.mark.world(init_process_group=False)
on_other_devices = pytest.mark.world(init_process_group=False, allow=["other-device"])


@pytest.fixture
def x(world):
    return torch.full((2, 3), float(world.rank), device=world.device)


def test_batch(world, x):
    theirs, before = torch.empty_like(x), (world.rank - 1) % 3
    calls = [
        dist.P2POp(dist.isend, x, (world.rank + 1) % 3),
        dist.P2POp(dist.irecv, theirs, before),
    ]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert (theirs == before).all()


def test_group_of_some_ranks(world, x):
    group = dist.new_group([0, 1])
    if world.rank < 2:
        dist.all_reduce(x, group=group)
        assert (x == 1).all()


@pytest.mark.parametrize("is_late", [False, True])
def test_future_of_the_result(world, x, is_late):
    gate = dist.new_group(backend="gloo")
    if is_late and world.rank:
        dist.barrier(gate)
    work = dist.all_reduce(x, async_op=True)
    result = work.get_future_result()
    if is_late and not world.rank:
        assert not result.done()
        dist.barrier(gate)
    assert result.wait() == 0 and work.is_completed()
    assert (x == 3).all()


def test_transposed_at_both_ends(world, x):
    values = torch.arange(6.0, device=world.device).view(2, 3)
    if world.rank == 0:
        dist.send(values.T, 1)
    elif world.rank == 1:
        dist.recv(x.T, 0)
        assert torch.equal(x, values)


def test_channels_last_at_one_end(world):
    x = torch.ones(2, 3, 4, 5, device=world.device)
    if world.rank == 0:
        dist.send(x.contiguous(memory_format=torch.channels_last), 1)
    elif world.rank == 1:
        dist.recv(x, 0)


def test_a_transfer_in_a_batch_has_a_work(world, x):
    with dist._coalescing_manager(device=world.device):
        works = [dist.isend(x, (world.rank + 1) % 3), dist.irecv(x.clone(), (world.rank - 1) % 3)]
    assert all(work is not None and work.is_completed() for work in works)


@pytest.mark.parametrize("fault", ["dtype", "strides"])
def test_a_refused_batch_is_closed(world, x, fault):
    refused = x.short() if fault == "dtype" else x[:, 0]
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"data type|contiguous|dense"):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, refused, (world.rank + 1) % 3)])
    dist.all_reduce(x)
    assert (x == 3).all()


@unbound
def test_a_group_binds_itself(world):
    torch.accelerator.set_device_index(7)
    dist.init_process_group(world.backend)
    assert dist.group.WORLD.bound_device_id == world.device


@on_other_devices
def test_a_barrier_ignores_the_current_device(world):
    torch.accelerator.set_device_index(0)
    dist.init_process_group(world.backend)
    dist.barrier()
    torch.accelerator.synchronize(world.device)
    assert dist.get_world_size() == 3


@on_other_devices
def test_devices_in_another_order(world):
    dist.init_process_group(world.backend)
    x = torch.ones(1, device=f"sim:{(world.rank + 1) % 3}")
    dist.all_reduce(x)
    dist.barrier()
    assert x.item() == 3


@unbound
def test_ring(world, x):
    dist.init_process_group(world.backend)
    theirs = torch.empty_like(x)
    works = [dist.irecv(theirs, (world.rank - 1) % 3), dist.isend(x, (world.rank + 1) % 3)]
    for work in works:
        work.wait()
    assert (theirs == (world.rank - 1) % 3).all()


@unbound
def test_ring_of_pairs_that_have_met(world, x):
    dist.init_process_group(world.backend)
    for pair in ([0, 1], [1, 2], [0, 2]):
        if world.rank in pair:
            (dist.send if world.rank == pair[0] else dist.recv)(x.clone(), sum(pair) - world.rank)
    theirs = torch.empty_like(x)
    works = [dist.irecv(theirs, (world.rank - 1) % 3), dist.isend(x, (world.rank + 1) % 3)]
    for work in works:
        work.wait()
    assert (theirs == (world.rank - 1) % 3).all()
