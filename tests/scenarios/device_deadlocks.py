"""Waits on an accelerator, where the host blocks after the call that is stuck. For four ranks."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

BLOCKING = {
    "int": lambda x: int(x),
    "truth": lambda x: 1 if x else 0,
    "format": lambda x: f"{x}",
    "after_kernels": lambda x: float((x * 2).exp().sum()),
    "mask": lambda x: x[x > 0],
    "copy_in": lambda x: torch.tensor([1, 2], device=x.device),
    "copy_out": lambda x: torch.empty(1).copy_(x),
    "event": lambda x: torch.accelerator.current_stream().record_event().synchronize(),
    "full_queue": lambda x: [x.neg() for _ in range(5000)],
}


@pytest.fixture
def x(world):
    # NCCL connects in the first call, which therefore blocks the host itself.
    tensor = torch.ones(1, device=world.device)
    dist.all_reduce(tensor)
    assert tensor.item() == world.size
    return tensor


@pytest.mark.parametrize("block", BLOCKING)
def test_omitted(world, x, block):
    if world.rank != 1:
        dist.all_reduce(x)  # waits
        BLOCKING[block](x)


def test_blocked_in_the_backward_pass(world, x):
    loss = x.clone().requires_grad_()[x > 0].sum()
    if world.rank != 1:
        dist.all_reduce(x)  # waits
        loss.backward()
        int(x)


def test_never_waited_for(world, x):
    if world.rank != 1:
        dist.all_reduce(x, async_op=True)  # waits
        torch.accelerator.synchronize()


def test_opposite_orders(world, x):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if world.rank else reversed(groups):
        dist.all_reduce(x, group=group)  # waits
    int(x)


def test_mesh_that_one_rank_omits(world):
    if world.rank != 1:
        init_device_mesh(world.device.type, (2, 2))  # waits


def test_mesh_group(world, x):
    group = world.mesh(dp=2, tp=2).get_group("tp")
    if world.rank != 3:
        dist.all_reduce(x, group=group)  # waits
        int(x)


def test_ddp(world, x):
    model = DistributedDataParallel(nn.Linear(1, 1).to(world.device))
    loss = model(x).sum()
    if world.rank != 1:
        loss.backward()  # waits
        int(loss.detach())


def test_ddp_with_a_hook(world, x):
    model = DistributedDataParallel(nn.Linear(1, 1).to(world.device))
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    loss = model(x).sum()
    if world.rank != 1:
        loss.backward()  # waits
        int(model.module.bias.grad)


def test_fsdp(world, x):
    model = fully_shard(nn.Linear(1, 4).to(world.device), mesh=world.mesh(dp=-1))
    if world.rank != 1:
        int(model(x).sum().detach())  # waits


def test_uneven_batches_from_a_loader_that_pins(world, x):
    rows = torch.ones(2 if world.rank == 1 else 3, 1)
    for batch in DataLoader(rows, num_workers=1, pin_memory=True):
        dist.all_reduce(x.copy_(batch[0]))  # waits
        int(x)


@pytest.mark.parametrize("occupation", ["sleeps", "computes", "polls"])
def test_right_although_work_is_queued(world, x, occupation):
    hosts = dist.new_group(backend="gloo")
    if world.rank == 0:
        dist.all_reduce(x)
        doubled, until = x * 2, time.monotonic() + 1.5
        while time.monotonic() < until:
            if occupation == "sleeps":
                time.sleep(torch.tensor(1.5).item())
            elif occupation == "computes":
                torch.ones(2500, 2500).mm(torch.ones(2500, 2500)).any()
            else:
                torch.accelerator.current_stream().query()
    dist.barrier(hosts)
    if world.rank > 0:
        dist.all_reduce(x)
        doubled = x * 2
    assert int(doubled) == 2 * world.size**2
