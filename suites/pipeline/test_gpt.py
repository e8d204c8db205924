"""The GPT under torch's pipeline schedules gives the unsplit loss and gradients."""

from functools import partial

import pytest
import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch, token_loss
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.staging import Stage, make_stage, sum_tied_gradients
from pytest_distparallel.suites.pipeline.driver import Pipeline, cut, model_and_batch
from pytest_distparallel.suites.pipeline.schedules import (
    DUAL_PIPE_V,
    GPIPE,
    INTERLEAVED,
    ONE_F_ONE_B,
    TWO_STAGES_PER_RANK,
    ZERO_BUBBLE,
)


@pytest.mark.parametrize("schedule_class", [ScheduleGPipe, Schedule1F1B], ids=["GPipe", "1F1B"])
def test_loss_and_gradients_match(world, schedule_class):
    if world.size > 1:
        world.require("point_to_point")
    microbatches = world.size + 1
    config = GPTConfig.fitting(stages=world.size, tied=True)
    model = make_model(config, world.device)
    batch = make_batch(config, world.device, rows=2 * microbatches)
    reference = Reference(model, batch, loss_fn)

    stage = make_stage(model, world.rank, world.size)
    schedule = schedule_class(
        PipelineStage(stage, world.rank, world.size, world.device),
        microbatches,
        loss_fn=partial(token_loss, count=batch.count),
        scale_grads=False,
    )
    losses = []
    inputs = [batch.tokens] if stage.is_first else []
    schedule.step(*inputs, target=batch.targets if stage.is_last else None, losses=losses)
    sum_tied_gradients([stage], world.mesh(pp=-1))

    reference.assert_matches(stage, sum(losses) if stage.is_last else None)


@pytest.mark.parametrize("schedule", TWO_STAGES_PER_RANK, ids=str)
def test_two_stages_per_rank_match(world, schedule):
    model, batch = model_and_batch(world, schedule, tied=True)
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(schedule, cut(world, model, schedule))
    loss = pipeline.step(batch)
    sum_tied_gradients(pipeline.modules, world.mesh(pp=-1))

    reference.assert_matches(pipeline.modules, loss)


def test_bfloat16_matches(world):
    world.require("bfloat16")
    model, batch = model_and_batch(world, ONE_F_ONE_B, dtype=torch.bfloat16)
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(ONE_F_ONE_B, cut(world, model, ONE_F_ONE_B))

    reference.assert_matches(pipeline.modules, pipeline.step(batch))


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, ZERO_BUBBLE], ids=str)
def test_activation_checkpointing_matches(world, schedule):
    model, batch = model_and_batch(world, schedule, checkpoint=True)
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(schedule, cut(world, model, schedule))

    reference.assert_matches(pipeline.modules, pipeline.step(batch))


def test_uneven_stages_match(world):
    """The first stage has three layers, the last has two, and any between them have one."""
    model, batch = model_and_batch(world, ONE_F_ONE_B, layers=world.size + 3)
    reference = Reference(model, batch, loss_fn)
    starts = [0, *range(3, world.size + 2), model.config.layers]

    def make_uneven(model, index, count):
        return Stage(model, range(starts[index], starts[index + 1]))

    pipeline = Pipeline(ONE_F_ONE_B, cut(world, model, ONE_F_ONE_B, make_uneven))

    reference.assert_matches(pipeline.modules, pipeline.step(batch))


@pytest.mark.parametrize("schedule", [GPIPE, ZERO_BUBBLE], ids=str)
def test_gradients_are_averaged_over_microbatches_on_request(world, schedule):
    model, batch = model_and_batch(world, schedule)
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(schedule, cut(world, model, schedule), scale_grads=True)
    pipeline.step(batch, count=batch.count / pipeline.microbatches)

    reference.assert_matches(pipeline.modules)


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, ZERO_BUBBLE], ids=str)
def test_gradients_accumulate_over_steps(world, schedule):
    model, batch = model_and_batch(world, schedule)
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(schedule, cut(world, model, schedule), microbatches=world.size)
    losses = [pipeline.step(half, count=batch.count) for half in batch.split(2)]

    reference.assert_matches(pipeline.modules, sum(losses) if pipeline.has_last else None)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_step(world, pipeline, optimizer, batch):
    optimizer.zero_grad()
    loss = pipeline.step(batch)
    sum_tied_gradients(pipeline.modules, world.mesh(pp=-1))
    optimizer.step()
    return loss


@pytest.mark.parametrize("schedule", [GPIPE, DUAL_PIPE_V], ids=str)
def test_tied_embeddings_stay_tied_in_training(world, schedule):
    model, batch = model_and_batch(world, schedule, tied=True)
    batches = [make_batch(model.config, world.device, len(batch.tokens), seed) for seed in range(3)]
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(schedule, cut(world, model, schedule))
    optimizer = sgd(torch.nn.ModuleList(pipeline.modules))
    losses = [train_step(world, pipeline, optimizer, batch) for batch in batches]

    reference.assert_weights_match(
        pipeline.modules, sgd, batches=batches, losses=losses if pipeline.has_last else None
    )


def test_batch_size_can_grow(world):
    """First the microbatches multiply, then each gets more rows."""
    model, batch = model_and_batch(world, INTERLEAVED)
    ramp = [(world.size, 1), (2 * world.size, 1), (2 * world.size, 3)]
    batches = [make_batch(model.config, world.device, count * rows) for count, rows in ramp]
    reference = Reference(model, batch, loss_fn)

    modules = {stage.stage_index: stage.submod for stage in cut(world, model, INTERLEAVED)}
    optimizer, losses = sgd(torch.nn.ModuleList(modules.values())), []
    for (count, _), batch in zip(ramp, batches, strict=True):
        # torch sizes a stage's buffers once, so each shape needs new stages around the modules.
        stages = cut(world, model, INTERLEAVED, lambda model, index, count: modules[index])
        pipeline = Pipeline(INTERLEAVED, stages, microbatches=count)
        losses.append(train_step(world, pipeline, optimizer, batch))

    reference.assert_weights_match(
        pipeline.modules, sgd, batches=batches, losses=losses if pipeline.has_last else None
    )
