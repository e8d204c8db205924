"""The GPT under torch's pipeline schedules gives the unsplit loss and gradients."""

from functools import partial

import pytest
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch, token_loss
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.staging import make_stage, sum_tied_gradients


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
