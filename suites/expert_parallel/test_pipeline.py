"""Stages exchange tokens among their own ranks, and pass the balancing loss on to the next."""

import pytest
import torch
from torch.distributed.pipelining import PipelineStage

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.expert_parallel.data_parallel import fsdp2
from pytest_distparallel.suites.expert_parallel.meshes import make_meshes
from pytest_distparallel.suites.expert_parallel.sharding import shard
from pytest_distparallel.suites.expert_parallel.training import (
    average,
    make_moe_gpt,
    own_rows,
    share_of_loss,
)
from pytest_distparallel.suites.gpt.data import Batch, make_batch
from pytest_distparallel.suites.gpt.experts import make_moe_stage
from pytest_distparallel.suites.pipeline.driver import Pipeline, require_transfers
from pytest_distparallel.suites.pipeline.schedules import GPIPE, ONE_F_ONE_B

STAGES, MICROBATCHES = 2, 3


def microbatched_loss(model, batch):
    """A microbatch is balanced over all its ranks, but cannot know the loads of later ones."""
    parts = batch.split(MICROBATCHES)
    return sum(share_of_loss(model(part.tokens), part.targets, batch.count) for part in parts)


def own_rows_of_each_microbatch(batch, meshes):
    parts = [own_rows(part, meshes) for part in batch.split(MICROBATCHES)]
    return Batch(torch.cat([p.tokens for p in parts]), torch.cat([p.targets for p in parts]))


@pytest.mark.parametrize(
    ("schedule", "stacked"),
    [(GPIPE, False), (ONE_F_ONE_B, True)],
    ids=["GPipe-separate", "1F1B-stacked"],
)
def test_loss_and_gradients_match(world, schedule, stacked, dtype):
    require_transfers(world, STAGES)
    meshes = make_meshes(world, pp=STAGES)
    index, ranks = meshes.pp.get_local_rank(), meshes.batch.size()
    model = make_moe_gpt(world, stacked=stacked, dtype=dtype)
    batch = make_batch(model.config, world.device, rows=2 * MICROBATCHES * ranks)
    reference = Reference(make_moe_stage(model, 0, 1), batch, microbatched_loss)

    module = make_moe_stage(model, index, STAGES)
    shard(module, meshes)
    module = fsdp2(module, meshes)
    stage = PipelineStage(module, index, STAGES, world.device, group=meshes.pp.get_group())
    pipeline = Pipeline(schedule, [stage], microbatches=MICROBATCHES, loss_fn=share_of_loss)
    loss = pipeline.step(own_rows_of_each_microbatch(batch, meshes), count=batch.count / ranks)

    reference.assert_matches(module, average(loss, meshes) if stage.is_last else None)
