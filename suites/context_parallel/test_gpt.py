"""The GPT on a split sequence gives the unsharded loss and gradients."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.context_parallel.sharding import backward, own_loss, shard_context
from pytest_distparallel.suites.context_parallel.split import Split
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard

VARIANTS = {
    "not_causal": {"causal": False},
    "grouped_queries": {"queries_per_key": 2, "fused_qkv": True},
    "recomputed": {"checkpoint": True},
    "bfloat16": {"dtype": torch.bfloat16},
}


def prepare(world, group, attention, zigzag=True, **options):
    config = GPTConfig.fitting(tp=world.size, context=6 * world.size, **options)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)
    split = Split(group, config.context, zigzag)
    shard_context(model, split, attention)
    return model, batch, split, reference


def test_loss_and_gradients_match(world, group, attention, zigzag):
    model, batch, split, reference = prepare(world, group, attention, zigzag)

    loss = backward(model, batch, split)

    forward = partial(own_loss, model, batch, split)
    reference.assert_matches(model, loss, forward=forward, replicated=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match(world, group, attention, variant):
    if variant == "bfloat16":
        world.require("bfloat16")
    model, batch, split, reference = prepare(world, group, attention, **VARIANTS[variant])

    reference.assert_matches(model, backward(model, batch, split), replicated=True)


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tensor", "sequence"])
def test_with_tensor_parallelism_matches(world, attention, sequence_parallel):
    if world.size < 4 or world.size % 2:
        pytest.skip("splitting both ways needs an even number of ranks, and at least 4")
    mesh = world.mesh(cp=-1, tp=2)
    model, batch, split, reference = prepare(
        world, mesh.get_group("cp"), attention, queries_per_key=world.size
    )

    shard(model, mesh["tp"], sequence_parallel=sequence_parallel)

    reference.assert_matches(model, backward(model, batch, split))


def test_with_fsdp2_over_the_same_ranks_matches(world, group, attention):
    model, batch, split, reference = prepare(world, group, attention)

    for module in (*model.blocks, model):
        fully_shard(module, mesh=world.mesh(cp=-1))
    loss = own_loss(model, batch, split)
    # FSDP2 averages the gradients, but the ranks' terms add up.
    (loss * world.size).backward()

    reference.assert_matches(model, loss, shards={"loss": (group, [Partial()])})
