"""A pipeline that runs forward only gives the unsplit outputs and touches no gradient."""

import inspect

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel import unsupported
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn
from pytest_distparallel.suites.pipeline.driver import Pipeline, cut, model_and_batch
from pytest_distparallel.suites.pipeline.schedules import (
    GPIPE,
    INTERLEAVED,
    ONE_F_ONE_B,
    SCHEDULES,
    ZERO_BUBBLE_V,
)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_eval_gives_logits_and_loss_but_no_gradients(world, schedule):
    model, batch = model_and_batch(world, schedule)
    reference = Reference(model, batch, lambda model, b: (model(b.tokens), loss_fn(model, b)))

    pipeline = Pipeline(schedule, cut(world, model, schedule))
    loss = pipeline.evaluate(batch)

    outputs = (pipeline.output, loss) if pipeline.has_last else None
    reference.assert_outputs_match(pipeline.modules, outputs)
    assert all(p.grad is None for module in pipeline.modules for p in module.parameters())


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, INTERLEAVED], ids=str)
def test_eval_around_a_step_leaves_its_gradients_alone(world, schedule):
    model, batch = model_and_batch(world, schedule)
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(schedule, cut(world, model, schedule))
    with torch.no_grad():
        pipeline.evaluate(batch)
    pipeline.step(batch)
    with torch.no_grad():
        loss = pipeline.evaluate(batch)

    reference.assert_matches(pipeline.modules, loss)


@pytest.mark.parametrize("schedule", [GPIPE, ONE_F_ONE_B, ZERO_BUBBLE_V], ids=str)
def test_outputs_are_not_kept_on_request(world, schedule):
    model, batch = model_and_batch(world, schedule)
    reference = Reference(model, batch, loss_fn)
    pipeline = Pipeline(schedule, cut(world, model, schedule))
    if "return_outputs" not in inspect.signature(pipeline.schedule.step).parameters:
        unsupported("this torch's step() has no return_outputs")

    loss = pipeline.step(batch, return_outputs=False)

    reference.assert_matches(pipeline.modules, loss)
    assert pipeline.output is None
    assert not any(stage.output_chunks for stage in pipeline.stages)


def test_outputs_can_be_fed_back_as_inputs(world):
    """Greedy decoding over a sliding window, by a schedule that has no loss."""
    model, batch = model_and_batch(world, GPIPE)
    rounds, last = 5, world.size - 1

    def slide(tokens, logits):
        return torch.cat([tokens[:, 1:], logits[:, -1:].argmax(-1)], dim=1)

    def decode(model, tokens):
        for _ in range(rounds):
            logits = model(tokens)
            tokens = slide(tokens, logits)
        return tokens, logits

    reference = Reference(model, batch.tokens, decode)

    stages = cut(world, model, GPIPE)
    schedule = GPIPE.build(stages, world.size, loss_fn=None, scale_grads=False)
    tokens = batch.tokens.clone()
    for _ in range(rounds):
        with torch.no_grad():
            logits = schedule.step(tokens) if world.rank == 0 else schedule.step()
        if world.rank == last:
            tokens = slide(tokens, logits)
        dist.broadcast(tokens, last)

    reference.assert_outputs_match(stages, (tokens, logits) if world.rank == last else None)
