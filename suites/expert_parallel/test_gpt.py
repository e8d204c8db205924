"""The GPT with its experts on different ranks gives the unsharded loss and gradients."""

from functools import partial

import pytest

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.expert_parallel.data_parallel import ddp, fsdp2
from pytest_distparallel.suites.expert_parallel.meshes import make_meshes
from pytest_distparallel.suites.expert_parallel.sharding import shard
from pytest_distparallel.suites.expert_parallel.training import (
    backward,
    loss_fn,
    model_and_batch,
    own_rows,
)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"], indirect=True)
def test_loss_and_gradients_match(world, stacked, dtype):
    model, batch = model_and_batch(world, stacked=stacked, dtype=dtype)
    reference, meshes = Reference(model, batch, loss_fn), make_meshes(world)

    shard(model, meshes)
    model = ddp(model, meshes)
    step = partial(backward, model, batch, meshes)

    reference.assert_matches(model, step(), forward=step)


@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_replicated_experts_match(world, stacked, wrap, dtype):
    """Experts reduce their gradients over pairs of ranks, and dense layers over all ranks."""
    model, batch = model_and_batch(world, stacked=stacked, dtype=dtype)
    reference, meshes = Reference(model, batch, loss_fn), make_meshes(world, dp=2)

    shard(model, meshes)
    model = wrap(model, meshes)

    reference.assert_matches(model, backward(model, batch, meshes))


def test_every_module_matches(world, stacked):
    model, batch = model_and_batch(world, stacked=stacked)
    reference, meshes = Reference(model, batch, loss_fn), make_meshes(world)

    shard(model, meshes)

    reference.assert_modules_match(model, partial(model, own_rows(batch, meshes).tokens))
