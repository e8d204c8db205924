"""What a stage does with its microbatches: their order, their shapes and what it keeps."""

import pytest
import torch
from torch.distributed.pipelining import PipelineStage

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import Batch, loss_fn
from pytest_distparallel.suites.gpt.staging import make_stage
from pytest_distparallel.suites.pipeline.driver import (
    ROWS_PER_MICROBATCH,
    Pipeline,
    cut,
    model_and_batch,
    require_transfers,
)
from pytest_distparallel.suites.pipeline.schedules import (
    GPIPE,
    INTERLEAVED,
    LOOPED,
    ONE_F_ONE_B,
    ZERO_BUBBLE,
)
from pytest_distparallel.suites.pipeline.watching import Activations, record_passes, watch_outputs


@pytest.mark.parametrize("schedule", [GPIPE, ONE_F_ONE_B], ids=str)
def test_passes_run_in_the_order_of_the_schedule(world, schedule):
    model, batch = model_and_batch(world, schedule)
    pipeline = Pipeline(schedule, cut(world, model, schedule))
    pipeline.step(batch)  # The first step has extra passes, which find the shapes.

    passes = record_passes(pipeline.modules[0])
    pipeline.step(batch)

    ahead = pipeline.microbatches if schedule is GPIPE else world.size - world.rank
    assert "".join(passes) == "F" * ahead + "BF" * (pipeline.microbatches - ahead) + "B" * ahead


def test_given_shapes_replace_the_pass_that_finds_them(world):
    model, batch = model_and_batch(world, GPIPE)
    reference = Reference(model, batch, loss_fn)
    config, module = model.config, make_stage(model, world.rank, world.size)

    def example(width):
        shape = (ROWS_PER_MICROBATCH, config.context, width)
        return torch.empty(shape, device=world.device, requires_grad=True)

    inputs = batch.tokens[:ROWS_PER_MICROBATCH] if module.is_first else example(config.width)
    outputs = example(config.vocabulary if module.is_last else config.width)
    stage = PipelineStage(module, world.rank, world.size, world.device, (inputs,), (outputs,))
    pipeline, passes = Pipeline(GPIPE, [stage]), record_passes(module)
    loss = pipeline.step(batch)

    reference.assert_matches(module, loss)
    assert passes.count("F") == pipeline.microbatches


def test_only_the_last_stage_keeps_outputs(world):
    model, batch = model_and_batch(world, GPIPE)
    reference = Reference(model, batch, lambda model, batch: model(batch.tokens))
    [stage] = cut(world, model, GPIPE)

    pipeline, outputs = Pipeline(GPIPE, [stage]), watch_outputs(stage.submod)
    pipeline.step(batch)

    reference.assert_outputs_match([stage], pipeline.output)
    assert (pipeline.output is not None) == stage.is_last
    # Any before these come from the passes that find the shapes.
    kept = [output() is not None for output in outputs[-pipeline.microbatches :]]
    assert kept == [stage.is_last] * pipeline.microbatches


@pytest.mark.parametrize("schedule", [INTERLEAVED, LOOPED, ZERO_BUBBLE], ids=str)
def test_activations_do_not_pile_up_over_steps(world, schedule):
    model, batch = model_and_batch(world, schedule)
    pipeline = Pipeline(schedule, cut(world, model, schedule))
    activations = Activations(pipeline.modules)

    pipeline.step(batch)
    activations.ignore_new_ones()
    pipeline.step(batch)

    assert activations.most_alive > 1
    assert activations.alive == 0


class Tallying(torch.nn.Linear):
    """Passes on its output, and a running total that reaches the loss by additions alone."""

    def forward(self, x, total=0):
        x = super().forward(x).tanh()
        return x, total + x.square().sum(-1)


def test_broadcast_gradient_crosses_stages(world):
    """The gradient of a sum is one number, viewed with a stride of zero."""
    require_transfers(world, world.size)
    layers = torch.nn.ModuleList(Tallying(5, 5) for _ in range(world.size)).to(world.device)
    x = torch.randn(4 * world.size, 5).to(world.device)

    def tally(layers, x):
        state = (x,)
        for layer in layers:
            state = layer(*state)
        return state[1].sum()

    reference = Reference(layers, x, tally)

    stage = PipelineStage(layers[world.rank], world.rank, world.size, world.device)
    pipeline = Pipeline(GPIPE, [stage], loss_fn=lambda state, targets, count: state[1].sum())
    loss = pipeline.step(Batch(x, x))

    reference.assert_matches([stage], loss, names={"": str(world.rank)})


@pytest.mark.parametrize("schedule", [GPIPE, ZERO_BUBBLE], ids=str)
def test_custom_weight_pass_runs_once_per_microbatch(world, schedule):
    """Backward leaves the gradients of the MLPs' weights to a callback, which may run later."""
    model, batch = model_and_batch(world, schedule)
    reference = Reference(model, batch, loss_fn)
    withheld, calls = [], []

    def withhold(weight):
        def hook(gradient):
            withheld.append((weight, gradient))
            return torch.zeros_like(gradient)

        weight.register_hook(hook)

    def make_weight_pass():
        owed = withheld.copy()
        withheld.clear()

        def weight_pass():
            calls.append(len(owed))
            for weight, gradient in owed:
                weight.grad += gradient

        return weight_pass

    stages = cut(world, model, schedule, dw_builder=make_weight_pass)
    for stage in stages:
        for block in stage.submod.blocks.values():
            withhold(block.mlp.up.weight)
    pipeline = Pipeline(schedule, stages)
    loss = pipeline.step(batch)

    reference.assert_matches(pipeline.modules, loss)
    assert len(calls) == len(stages) * pipeline.microbatches
    assert all(calls)
