"""A pipeline that cannot work says why, and does not hang or compute something else."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

from pytest_distparallel.suites.gpt.data import Batch, make_batch
from pytest_distparallel.suites.gpt.staging import make_stage
from pytest_distparallel.suites.pipeline.driver import Pipeline, cut, model_and_batch
from pytest_distparallel.suites.pipeline.schedules import (
    DUAL_PIPE_V,
    GPIPE,
    INTERLEAVED,
    LOOPED,
    ONE_F_ONE_B,
    ZERO_BUBBLE_V,
)


def checked_pipeline(world, schedule):
    """One that has run a good step, and compares each later microbatch with that step's."""
    model, batch = model_and_batch(world, schedule)
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # Stages read this as they are built.
    pipeline = Pipeline(schedule, cut(world, model, schedule))
    pipeline.step(batch)
    return pipeline, batch


@pytest.mark.world(1)
@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda x: x[:, :7], r"(?is)input.*shape.*\b7\b"), (torch.Tensor.int, "(?s)input.*int32")],
    ids=["shape", "dtype"],
)
def test_changed_input_is_refused(world, change, message):
    pipeline, batch = checked_pipeline(world, GPIPE)

    with pytest.raises(RuntimeError, match=message):
        pipeline.step(Batch(change(batch.tokens), batch.targets))


@pytest.mark.world(1)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, :7], r"(?is)output.*shape.*\b7\b"),
        (torch.Tensor.half, "(?s)output.*float16"),
    ],
    ids=["shape", "dtype"],
)
def test_changed_output_is_refused(world, change, message):
    pipeline, batch = checked_pipeline(world, LOOPED)
    pipeline.modules[0].register_forward_hook(lambda module, args, output: change(output))

    with pytest.raises(RuntimeError, match=message):
        pipeline.step(batch)


@pytest.mark.world(1)
def test_fewer_rows_than_microbatches_are_refused(world):
    model, _ = model_and_batch(world, GPIPE)
    pipeline = Pipeline(GPIPE, cut(world, model, GPIPE), microbatches=4)

    with pytest.raises((ValueError, AssertionError), match=r"Expecting 4 .* got 3|size 3 is small"):
        pipeline.step(make_batch(model.config, world.device, rows=3))


@pytest.mark.world(1)
def test_weight_pass_before_backward_is_refused(world):
    model, batch = model_and_batch(world, GPIPE)
    [stage] = cut(world, model, GPIPE, dw_builder=lambda: lambda: None)
    Pipeline(GPIPE, [stage]).step(batch)

    with pytest.raises(AssertionError, match="without first calling `backward_one_chunk"):
        stage.backward_weight_one_chunk(0)


def test_stage_index_out_of_range_is_refused(world):
    model, _ = model_and_batch(world, GPIPE)

    with pytest.raises(ValueError, match=f"index {world.size} is out of range"):
        PipelineStage(model, world.size, world.size, world.device)


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, DUAL_PIPE_V], ids=str)
def test_fewer_microbatches_than_stages_are_refused(world, schedule):
    model, _ = model_and_batch(world, schedule)
    too_few = schedule.stage_count(world.size) - 1

    with pytest.raises(ValueError, match=r"microbatches.*stages"):
        schedule.build(cut(world, model, schedule), too_few, None, scale_grads=False)


def test_microbatches_that_do_not_fill_the_rounds_are_refused(world):
    if world.size == 1:
        pytest.skip("with one rank, any number of microbatches fills the rounds")
    model, _ = model_and_batch(world, INTERLEAVED)

    with pytest.raises(ValueError, match=r"multiple of the number of rounds \(2\)"):
        Pipeline(INTERLEAVED, cut(world, model, INTERLEAVED), microbatches=2 * world.size + 1)


@pytest.mark.parametrize("schedule", [ZERO_BUBBLE_V, DUAL_PIPE_V], ids=str)
def test_v_shape_without_two_stages_per_rank_is_refused(world, schedule):
    model, _ = model_and_batch(world, GPIPE)
    module = make_stage(model, world.rank, world.size)

    with pytest.raises(ValueError, match=r"2 stages per rank, but got 1|V schedules"):
        Pipeline(schedule, [PipelineStage(module, world.rank, world.size, world.device)])
