"""Futures whose callbacks could free a rank, and ones whose callbacks cannot. For two ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

# The slow calls share one tensor, whose values do not matter.
pytestmark = pytest.mark.world(allow=["read-before-wait", "changed-in-flight"])

ATTACH = {
    "then": lambda future, callback: future.then(callback),
    "add_done_callback": lambda future, callback: future.add_done_callback(callback),
    "collect_all": lambda future, callback: torch.futures.collect_all([future]).then(callback),
}


def slow_future():
    """It takes many times --dist-stall, all of it in C++."""
    group, x = dist.new_group(), torch.zeros(5_000_000)
    return [dist.all_reduce(x, group=group, async_op=True) for _ in range(40)][-1].get_future()


@pytest.mark.parametrize("attach", ATTACH)
def test_right_with_a_callback_that_sends(world, attach):
    peer, sent = 1 - world.rank, torch.futures.Future()
    ATTACH[attach](slow_future(), lambda _: sent.set_result(dist.send(torch.ones(1), peer)))
    dist.recv(torch.ones(1), peer)
    sent.wait()


def test_right_with_a_backward_pass_that_a_peers_callback_ends(world):
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    loss, slow = model(torch.ones(1)).sum(), slow_future()
    if world.rank == 0:
        loss.backward()
        dist.send(torch.ones(1), 1)
    else:
        # It stands in for the gradients of the weight and the bias.
        slow.then(lambda _: dist.all_reduce(torch.ones(2)))
        dist.recv(torch.ones(1), 0)


def test_stuck_once_the_callback_has_run(world):
    slow_future().then(lambda _: None)
    dist.recv(torch.ones(1), 1 - world.rank)


def test_stuck_beside_work_that_nobody_waited_for(world):
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.recv(torch.ones(1), 1 - world.rank)


def test_stuck_since_the_callback_can_never_run(world):
    if world.rank == 0:
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        future.then(lambda _: dist.send(torch.ones(1), 1))
    dist.recv(torch.ones(1), 1 - world.rank)
