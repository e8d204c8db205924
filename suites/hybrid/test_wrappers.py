"""Pipeline schedules drive DDP and FSDP2: each reduces the gradients when the last one is in."""

from functools import partial

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn
from pytest_distparallel.suites.hybrid.data_parallel import ddp, fsdp2, replicate
from pytest_distparallel.suites.hybrid.layout import REST, Layout
from pytest_distparallel.suites.hybrid.tasks import GPT_TASK, assert_run_matches, make_gpt
from pytest_distparallel.suites.hybrid.training import Recipe, Trainer
from pytest_distparallel.suites.pipeline.schedules import (
    GPIPE,
    INTERLEAVED,
    LOOPED,
    ONE_F_ONE_B,
    ZERO_BUBBLE,
    ZERO_BUBBLE_V,
)

# As is usual in a pipeline, where resharding would cost an all-gather for every microbatch.
fsdp2_kept_whole = partial(fsdp2, reshard_after_forward=False)


def prepare(world, wrap, schedule, compute_dtype=None, **options):
    """Two pipeline ranks if that leaves replicas; otherwise every rank is a replica."""
    layout = Layout(dp=REST, pp=2 if world.size > 2 and world.size % 2 == 0 else 1).on(world)
    recipe = Recipe(layout, wrap, schedule=schedule, **options)
    rows = 4 * layout.dp * recipe.microbatch_rows
    model = make_gpt(world.device, 1, schedule.stage_count(layout.pp), tied=False)
    [batch] = GPT_TASK.batches(model, rows, steps=1)
    reference = Reference(model, batch, loss_fn, compute_dtype=compute_dtype)
    return Trainer(world, model, recipe, rows), batch, reference


@pytest.mark.parametrize("schedule", [GPIPE, LOOPED, ZERO_BUBBLE], ids=str)
def test_ddp_gradients_match(world, schedule):
    trainer, batch, reference = prepare(world, ddp, schedule)

    reference.assert_matches(trainer.pipeline.modules, trainer.backward(batch))


def test_ddp_reduces_once_a_step(world):
    trainer, batch, _ = prepare(world, ddp, ONE_F_ONE_B)
    [module], reduced = trainer.pipeline.modules, []

    def counting(group, bucket):
        reduced.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    module.register_comm_hook(module.process_group, counting)
    trainer.step(batch)
    trainer.step(batch)

    assert sum(reduced) == 2 * sum(weight.numel() for weight in module.parameters())


def test_ddp_trains_after_shapes_are_inferred(world):
    trainer, batch, reference = prepare(world, ddp, GPIPE, infer_shapes=True)

    trainer.step(batch)
    trainer.step(batch)

    assert_run_matches(reference, trainer, [batch, batch])


@pytest.mark.parametrize("schedule", [GPIPE, LOOPED, ZERO_BUBBLE, ZERO_BUBBLE_V], ids=str)
def test_fsdp2_gradients_match_and_weights_end_sharded(world, schedule):
    trainer, batch, reference = prepare(world, fsdp2_kept_whole, schedule)

    reference.assert_matches(trainer.stages, trainer.backward(batch))
    assert all(isinstance(w, DTensor) for stage in trainer.stages for w in stage.parameters())


@pytest.mark.parametrize("schedule", [INTERLEAVED, ZERO_BUBBLE], ids=str)
def test_fsdp2_resharding_after_forward_matches(world, schedule):
    trainer, batch, reference = prepare(world, partial(fsdp2, reshard_after_forward=True), schedule)

    reference.assert_matches(trainer.stages, trainer.backward(batch))


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, ZERO_BUBBLE], ids=str)
def test_fsdp2_in_bfloat16_matches(world, schedule):
    world.require("bfloat16")
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    wrap = partial(fsdp2_kept_whole, mp_policy=precision)
    trainer, batch, reference = prepare(world, wrap, schedule, torch.bfloat16, infer_shapes=True)

    reference.assert_matches(trainer.stages, trainer.backward(batch))
    if trainer.pipeline.has_last:
        assert trainer.pipeline.output.dtype == torch.bfloat16


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, ZERO_BUBBLE], ids=str)
def test_replicate_gradients_match(world, schedule):
    trainer, batch, reference = prepare(world, replicate, schedule)

    reference.assert_matches(trainer.stages, trainer.backward(batch))
