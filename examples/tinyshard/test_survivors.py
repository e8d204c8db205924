import os
import signal

import pytest
import torch.distributed as dist
from samples import loss_fn, make_batch, make_model
from tinyshard import average_gradients, survivors

from pytest_distparallel.parity import Reference


@pytest.mark.world(4, may_die=[1])
def test_three_ranks_train_on_when_the_fourth_is_killed(world):
    model, batch = make_model(world), make_batch(world, rows=6)
    watch = dist.new_group(backend="gloo")
    dist.barrier(watch)  # Nobody may die while others are still connecting.
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)

    group = survivors(watch)
    reference = Reference(model, batch, loss_fn, group=group)
    loss_fn(model, batch.chunk(group.size())[group.rank()]).backward()
    average_gradients(model, group)

    assert dist.get_process_group_ranks(group) == [0, 2, 3]
    reference.assert_matches(model, replicated=True)
