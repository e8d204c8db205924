"""Accumulation, clipping and optimizer steps, with tensor parallelism inside DP or PP."""

from functools import partial

import pytest
import torch
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.staging import make_stage, sum_tied_gradients
from pytest_distparallel.suites.megatron import training
from pytest_distparallel.suites.megatron.gpt import TensorParallel

MICROBATCHES = 2
LIMITS = {"clipped": 0.5, "not_clipped": 50.0}


def sgd(model):
    """Adam would hide a gradient that is wrong by a constant factor."""
    return torch.optim.SGD(model.parameters(), lr=2.0)


def small_updates(dtype):
    """bfloat16 weights cannot hold these. The float32 case checks them."""
    return [] if dtype == torch.float32 else ["*"]


def prepare(world, outer, dtype, rounds=1):
    """Pairs of ranks shard each layer where the world allows; `outer` names the other dimension."""
    mesh = world.mesh(**{outer: -1, "tp": 1 if world.size % 2 else 2})
    count = mesh[outer].size()
    stages, replicas = (count, 1) if outer == "pp" else (1, count)
    config = GPTConfig.fitting(tp=mesh["tp"].size(), stages=stages, tied=True, dtype=dtype)
    batch = make_batch(config, world.device, rows=2 * MICROBATCHES * replicas * rounds)
    tp = TensorParallel(config, mesh.get_group("tp"), sequence_parallel=True)
    return make_model(config, world.device), batch, tp, mesh[outer]


def make_pipeline(world, model, batch, tp, pp, rounds=1):
    """This rank's stage, and a step that accumulates over `rounds` runs of the schedule."""
    if pp.size() > 1:
        world.require("point_to_point")
    stage = make_stage(model, pp.get_local_rank(), pp.size())
    tp.shard(stage)
    schedule = ScheduleGPipe(
        PipelineStage(stage, pp.get_local_rank(), pp.size(), world.device, group=pp.get_group()),
        MICROBATCHES,
        loss_fn=partial(tp.token_loss, count=batch.count),
        scale_grads=False,
    )

    def step():
        total = 0
        for part in batch.split(rounds):
            losses, inputs = [], [part.tokens] if stage.is_first else []
            schedule.step(*inputs, target=part.targets if stage.is_last else None, losses=losses)
            total += sum(losses)
        tp.sum_partial_gradients(stage)
        sum_tied_gradients([stage], pp)
        return total if stage.is_last else None

    return stage, step


def test_data_parallel_accumulation(world, dtype):
    model, batch, tp, dp = prepare(world, "dp", dtype)
    reference = Reference(model, batch, loss_fn)

    tp.shard(model)
    loss = training.accumulate(model, batch, MICROBATCHES, tp, dp.get_group())

    reference.assert_matches(model, loss, shards=tp.shards, replicated=tp.group.size() == 1)
    reference.assert_grad_norm_matches(training.gradient_norm(model, tp.group))


@pytest.mark.parametrize("limit", LIMITS)
def test_data_parallel_steps(world, dtype, limit):
    model, batch, tp, dp = prepare(world, "dp", dtype)
    reference = Reference(model, batch, loss_fn)

    tp.shard(model)
    optimizer, losses, norms = sgd(model), [], []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(training.accumulate(model, batch, MICROBATCHES, tp, dp.get_group()))
        norms.append(training.clip(model, LIMITS[limit], tp.group))
        optimizer.step()

    assert (norms[0] > LIMITS[limit]) == (limit == "clipped")
    reference.assert_weights_match(
        model,
        sgd,
        steps=2,
        max_norm=LIMITS[limit],
        losses=losses,
        grad_norms=norms,
        shards=tp.shards,
        replicated=tp.group.size() == 1,
        allow_weak=small_updates(dtype),
    )


def test_pipeline_accumulates_over_several_runs(world, dtype):
    model, batch, tp, pp = prepare(world, "pp", dtype, rounds=2)
    reference = Reference(model, batch, loss_fn)

    stage, step = make_pipeline(world, model, batch, tp, pp, rounds=2)
    loss = step()

    reference.assert_matches(stage, loss, forward=step, shards=tp.shards)


def test_pipeline_clips_by_the_global_norm(world, dtype):
    model, batch, tp, pp = prepare(world, "pp", dtype)
    reference = Reference(model, batch, loss_fn)

    stage, step = make_pipeline(world, model, batch, tp, pp)
    step()
    norm = training.clip(stage, LIMITS["clipped"], tp.group, pp.get_group())
    sgd(stage).step()

    reference.assert_weights_match(
        stage,
        sgd,
        max_norm=LIMITS["clipped"],
        grad_norms=[norm],
        shards=tp.shards,
        allow_weak=small_updates(dtype),
    )
