"""A mixture of experts' balancing loss travels through the stages and trains every router."""

from functools import partial

import pytest
import torch

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.experts import make_moe_stage, moe_loss
from pytest_distparallel.suites.pipeline.driver import Pipeline, cut, model_and_batch
from pytest_distparallel.suites.pipeline.moe import EXPERT_INTERVAL, add_experts
from pytest_distparallel.suites.pipeline.schedules import GPIPE, ONE_F_ONE_B, ZERO_BUBBLE_V


def prepare(world, schedule, coefficient):
    """Every stage gets a dense layer and a layer of experts."""
    layers = EXPERT_INTERVAL * schedule.stage_count(world.size)
    model, batch = model_and_batch(world, schedule, layers=layers)
    add_experts(model)
    loss_fn = partial(moe_loss, coefficient=coefficient)
    reference = Reference(
        make_moe_stage(model, 0, 1),
        batch,
        lambda model, batch: loss_fn(model(batch.tokens), batch.targets, batch.count),
    )
    stages = cut(world, model, schedule, make_moe_stage)
    microbatches = max(2, world.size)
    return Pipeline(schedule, stages, microbatches=microbatches, loss_fn=loss_fn), batch, reference


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, ZERO_BUBBLE_V], ids=str)
def test_total_loss_and_gradients_match(world, schedule):
    pipeline, batch, reference = prepare(world, schedule, coefficient=0.3)

    reference.assert_matches(pipeline.modules, pipeline.step(batch))


def test_every_stages_router_feels_the_coefficient(world):
    def router_gradient(coefficient):
        pipeline, batch, _ = prepare(world, GPIPE, coefficient)
        pipeline.step(batch)
        *_, block = pipeline.modules[0].blocks.values()
        return block.mlp.router.weight.grad

    without, once, twice = map(router_gradient, [0, 1, 2])

    assert (once - without).norm() > 0.01 * without.norm()
    torch.testing.assert_close(twice - once, once - without)


def test_balancing_loss_cut_from_the_graph_is_noticed(world):
    """The negative control: the loss is still right, and only the gradients tell."""
    pipeline, batch, reference = prepare(world, GPIPE, coefficient=0.3)

    def cut_gradient(module, args, output):
        hidden, balance = output
        return hidden, balance.detach() + 0 * balance

    if pipeline.has_first:
        pipeline.modules[0].register_forward_hook(cut_gradient)
    loss = pipeline.step(batch)

    with pytest.raises(WrongResult, match=r"blocks\.1\.mlp\.router"):
        reference.assert_matches(pipeline.modules, loss)
