"""Schedules that a user writes out, or whose actions a user replaces, give the unsplit result."""

import pytest
from torch.distributed.pipelining import PipelineStage, schedules

from pytest_distparallel import unsupported
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn
from pytest_distparallel.suites.gpt.staging import make_stage
from pytest_distparallel.suites.pipeline.driver import Pipeline, cut, model_and_batch
from pytest_distparallel.suites.pipeline.schedules import GPIPE, ZERO_BUBBLE, WrittenSchedule

MICROBATCHES = 2


def looped(ranks):
    return [*range(ranks), *range(ranks)]


def v_shaped(ranks):
    return [*range(ranks), *reversed(range(ranks))]


def lopsided(ranks):
    return [0, 0, *range(ranks)]


@pytest.mark.parametrize(
    ("placement", "backward"),
    [
        pytest.param(v_shaped, ["B0 B1"], id="v_shaped"),
        pytest.param(lopsided, ["B0 B1"], id="three_stages_on_one_rank"),
        pytest.param(looped, ["B1 B0"], id="backward_in_reverse"),
        pytest.param(looped, ["I0 I1", "W1 W0"], id="weight_passes_last"),
    ],
)
def test_written_schedule_matches(world, tmp_path, placement, backward):
    owners = placement(world.size)
    model, batch = model_and_batch(world, GPIPE, layers=len(owners))
    reference = Reference(model, batch, loss_fn)

    def stages_of(rank):
        return [index for index, owner in enumerate(owners) if owner == rank]

    def actions(rank):
        held = stages_of(rank)
        phases = [(held, "F0 F1"), *((held[::-1], passes) for passes in backward)]
        return [f"{i}{one}" for order, passes in phases for i in order for one in passes.split()]

    schedule = WrittenSchedule([actions(rank) for rank in range(world.size)], tmp_path)
    stages = [
        PipelineStage(make_stage(model, index, len(owners)), index, len(owners), world.device)
        for index in stages_of(world.rank)
    ]
    pipeline = Pipeline(schedule, stages, microbatches=MICROBATCHES)

    reference.assert_matches(pipeline.modules, pipeline.step(batch))


def test_backward_before_forward_is_refused(world, tmp_path):
    model, _ = model_and_batch(world, GPIPE)
    ranks = range(world.size)
    rows = [[f"{rank}{kind}{number}" for kind in "BF" for number in ranks] for rank in ranks]

    with pytest.raises(AssertionError, match="without first running Forward"):
        Pipeline(WrittenSchedule(rows, tmp_path), cut(world, model, GPIPE), microbatches=world.size)


def test_handler_replaces_an_action(world):
    model, batch = model_and_batch(world, ZERO_BUBBLE)
    reference = Reference(model, batch, loss_fn)
    pipeline = Pipeline(ZERO_BUBBLE, cut(world, model, ZERO_BUBBLE))
    if not hasattr(pipeline.schedule, "register_custom_function"):
        unsupported("this torch's schedules have no register_custom_function()")
    stages, handled = {stage.stage_index: stage for stage in pipeline.stages}, []

    def weight_pass(action, ctx):
        handled.append((action.stage_index, action.microbatch_index))
        stages[action.stage_index].backward_weight_one_chunk(action.microbatch_index)

    pipeline.schedule.register_custom_function(schedules.BACKWARD_WEIGHT, weight_pass)
    loss = pipeline.step(batch)

    reference.assert_matches(pipeline.modules, loss)
    assert sorted(handled) == [(i, m) for i in stages for m in range(pipeline.microbatches)]
