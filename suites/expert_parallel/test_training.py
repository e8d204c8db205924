"""Optimizer steps, clipped by a norm in which every expert counts once."""

import torch

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.expert_parallel.data_parallel import ddp
from pytest_distparallel.suites.expert_parallel.meshes import make_meshes
from pytest_distparallel.suites.expert_parallel.routing import NEVER, loads, steer
from pytest_distparallel.suites.expert_parallel.sharding import shard
from pytest_distparallel.suites.expert_parallel.training import (
    backward,
    clip,
    loss_fn,
    model_and_batch,
)

MAX_NORM = 0.5


def sgd(model):
    """Adam would hide a factor, and `foreach` refuses a mix of DTensors and plain tensors."""
    return torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.1, foreach=False)


def test_clipped_steps_match(world, dtype):
    model, batch = model_and_batch(world, stacked=True, dtype=dtype)
    reference = Reference(model, batch, loss_fn)
    meshes = make_meshes(world, dp=2 if world.size % 4 == 0 else 1)

    shard(model, meshes)
    model, optimizer, losses, norms = ddp(model, meshes), sgd(model), [], []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(backward(model, batch, meshes))
        norms.append(clip(model, MAX_NORM, meshes))
        optimizer.step()

    assert min(norms) > MAX_NORM
    reference.assert_weights_match(
        model, sgd, steps=2, max_norm=MAX_NORM, losses=losses, grad_norms=norms
    )


def test_an_idle_expert_still_decays(world, dtype):
    """An optimizer passes over a weight whose gradient is None instead of zeros."""
    model, batch = model_and_batch(world, dtype=dtype)
    steer(model, {2: NEVER})
    assert not loads(model, batch)[:, 2].any()
    reference, meshes = Reference(model, batch, loss_fn), make_meshes(world)

    shard(model, meshes)
    model = ddp(model, meshes)
    backward(model, batch, meshes)
    sgd(model).step()

    # Its decay is compared, though no gradient is there to be wrong.
    reference.assert_weights_match(model, sgd, allow_weak=["*.experts.2.*"])
