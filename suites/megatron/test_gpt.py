"""The GPT sharded by hand gives the unsharded loss and gradients."""

from functools import partial

import pytest

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.megatron.gpt import TensorParallel

VARIANTS = {
    "plain": lambda heads: {},
    "tied": lambda heads: {"tied": True},
    "fused_qkv": lambda heads: {"fused_qkv": True, "queries_per_key": 2},
    "one_key_head": lambda heads: {"queries_per_key": heads},
}


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_and_gradients_match(world, group, dtype, variant, sequence_parallel):
    options = VARIANTS[variant](GPTConfig.fitting(tp=world.size).heads)
    config = GPTConfig.fitting(tp=world.size, dtype=dtype, **options)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    tp = TensorParallel(config, group, sequence_parallel)
    tp.shard(model)
    forward = partial(model, batch.tokens)
    loss = tp.token_loss(forward(), batch.targets, batch.count)
    loss.backward()
    tp.sum_partial_gradients(model)

    reference.assert_matches(model, loss, forward=forward, shards=tp.shards)
