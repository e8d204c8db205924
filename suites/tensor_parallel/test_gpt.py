"""The GPT under DTensor tensor parallelism gives the unsharded loss and gradients."""

import pytest
from torch.distributed.tensor.parallel import loss_parallel

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tensor", "sequence"])
def test_loss_and_gradients_match(world, sequence_parallel):
    config = GPTConfig.fitting(tp=world.size)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    shard(model, world.mesh(tp=-1), sequence_parallel=sequence_parallel)
    loss = loss_fn(model, batch)
    loss.backward()

    reference.assert_matches(model, loss)


def test_loss_on_sharded_logits_matches(world):
    config = GPTConfig.fitting(tp=world.size, tied=True)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    shard(model, world.mesh(tp=-1), loss_parallel=True)
    with loss_parallel():
        loss = loss_fn(model, batch)
        loss.backward()

    reference.assert_matches(model, loss)
