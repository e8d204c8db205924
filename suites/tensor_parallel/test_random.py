"""Random numbers must differ between the shards of a tensor and agree between its replicas."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from pytest_distparallel.suites.tensor_parallel.modules import (
    bumpy_loss,
    make_input,
    make_mlp,
    mlp_plan,
)
from pytest_distparallel.suites.tensor_parallel.randomness import (
    Streams,
    get_state,
    per_shard_streams_off,
    set_state,
)


def draw(world, generator=None):
    return torch.randn(33, device=world.device, generator=generator)


def distinct_shards(tensor):
    shards = tensor.full_tensor().chunk(tensor.device_mesh.size())
    return len({tuple(shard.flatten().tolist()) for shard in shards})


@pytest.mark.parametrize("per_shard", [True, False], ids=["per-shard", "one-stream"])
def test_initialising_sharded_weights(world, dp, per_shard):
    world.require("sharded_rng")
    grid = world.mesh(dp=dp, tp=-1)
    linear = nn.Linear(5, 7 * world.size, device="meta")
    parallelize_module(linear, grid["tp"], ColwiseParallel(output_layouts=Replicate()))
    assert linear.weight.is_meta

    linear.to_empty(device=world.device).reset_parameters()
    with nullcontext() if per_shard else per_shard_streams_off():
        linear.reset_parameters()

    if dp > 1:
        world.assert_same(linear)
    for parameter in linear.parameters():
        assert distinct_shards(parameter) == (grid["tp"].size() if per_shard else 1)


def test_restoring_the_state_replays_the_draws(world):
    state = get_state(world.device)
    snapshot = state.clone()
    first = [draw(world) for _ in range(3)]
    assert not torch.equal(get_state(world.device), snapshot)

    for _ in range(2):
        set_state(world.device, state)
        assert all(torch.equal(draw(world), drawn) for drawn in first)
    assert torch.equal(state, snapshot)


def test_a_forked_stream_and_the_default_do_not_disturb_each_other(world):
    default_seed, forked_seed = 11, 12 + world.rank
    torch.manual_seed(default_seed)
    streams = Streams(world.device, shard=forked_seed)
    default_alone = torch.Generator(world.device).manual_seed(default_seed)
    forked_alone = torch.Generator(world.device).manual_seed(forked_seed)

    for _ in range(3):
        assert torch.equal(draw(world), draw(world, default_alone))
        with streams.fork("shard"):
            assert torch.equal(draw(world), draw(world, forked_alone))


def test_a_stream_for_each_shard_differs_across_shards_only(world, dp):
    grid = world.mesh(dp=dp, tp=-1)
    streams = Streams(world.device, shard=1 + grid["tp"].get_local_rank())

    with streams.fork("shard"):
        sharded = DTensor.from_local(draw(world), grid["tp"], [Shard(0)])
    replicated = draw(world)

    world.assert_same({"sharded": sharded, "replicated": replicated})
    assert distinct_shards(sharded) == grid["tp"].size()


def test_recomputation_replays_each_ranks_own_dropout(world, mesh):
    model, x = parallelize_module(make_mlp(world), mesh, mlp_plan()), make_input(world)

    def forward(x):
        return model.down(F.dropout(model.up(x), 0.5))

    def gradients(run, seed):
        torch.manual_seed(seed + world.rank)
        found = torch.autograd.grad(bumpy_loss(run(x)), [model.up.weight, model.down.weight])
        return torch.cat([gradient.to_local().flatten() for gradient in found])

    recomputed = gradients(lambda x: checkpoint(forward, x, use_reentrant=False), seed=100)

    assert torch.equal(recomputed, gradients(forward, seed=100))
    assert not torch.equal(recomputed, gradients(forward, seed=200))
