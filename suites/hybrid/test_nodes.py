"""HSDP on two nodes: weights are sharded within a node, and only gradients cross between them."""

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, token_loss
from pytest_distparallel.suites.hybrid.tasks import GPT_TASK

NODES = 2


@pytest.mark.world(min_size=2 * NODES, nodes=NODES)
def test_hsdp_shards_within_a_node_and_replicates_across_nodes(world):
    node_of = [None] * world.size
    dist.all_gather_object(node_of, world.node)
    if len(set(map(node_of.count, node_of))) > 1:
        pytest.skip("needs machines with equal numbers of ranks")
    model = GPT_TASK.make_model(world.device, 1, 2)
    [batch] = GPT_TASK.batches(model, rows=2 * world.size, steps=1)
    reference = Reference(model, batch, loss_fn)
    mesh = world.mesh(replicate=NODES, shard=-1)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)

    own = batch.split(world.size)[world.rank]
    with world.record() as calls:
        # FSDP takes the mean of the ranks' gradients.
        loss = token_loss(model(own.tokens), own.targets, batch.count / world.size)
        loss.backward()
    mean = loss.detach() / world.size
    dist.all_reduce(mean)

    reference.assert_matches(model, mean)
    within = (world.node,) * (world.size // NODES)
    assert {(call.op, tuple(node_of[rank] for rank in call.ranks)) for call in calls} == {
        ("all_gather", within),
        ("reduce_scatter", within),
        ("all_reduce", tuple(range(NODES))),
    }
