"""Correct sharding raises no alarm. PARITY_SEEDS sets how many models and batches are tried."""

import os

import pytest
import torch
from parity_models import fsdp

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch, token_loss
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard
from pytest_distparallel.suites.megatron import training
from pytest_distparallel.suites.megatron.gpt import TensorParallel

pytestmark = pytest.mark.world(4)


def dtensor(world, reference, model, batch):
    shard(model, world.mesh(tp=-1), sequence_parallel=True)
    loss = loss_fn(model, batch)
    loss.backward()
    reference.assert_matches(model, loss)


def fsdp_over_dtensor(world, reference, model, batch):
    mesh = world.mesh(dp=2, tp=2)
    shard(model, mesh["tp"])
    fsdp(model, mesh["dp"])
    part = batch.split(2)[mesh["dp"].get_local_rank()]
    token_loss(model(part.tokens), part.targets, batch.count / 2).backward()
    reference.assert_matches(model)


def megatron_training_step(world, reference, model, batch):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=1.0)

    mesh = world.mesh(dp=2, tp=2)
    tp = TensorParallel(model.config, mesh.get_group("tp"), sequence_parallel=True)
    tp.shard(model)
    loss = training.accumulate(model, batch, 2, tp, mesh.get_group("dp"))
    reference.assert_matches(model, loss, shards=tp.shards)
    norm = training.clip(model, 1.0, tp.group)
    reference.assert_grad_norm_matches(norm)
    sgd(model).step()
    # 16 bits cannot hold the smallest updates.
    small = [] if model.config.dtype == torch.float32 else ["*"]
    reference.assert_weights_match(
        model, sgd, max_norm=1.0, grad_norms=[norm], shards=tp.shards, allow_weak=small
    )


LAYOUTS = [dtensor, fsdp_over_dtensor, megatron_training_step]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PARITY_SEEDS", "3"))))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_no_false_alarm(world, dtype, seed):
    config = GPTConfig.fitting(tp=4, dtype=dtype, tied=seed % 2 == 0)
    model = make_model(config, world.device, seed)
    batch = make_batch(config, world.device, rows=8, seed=seed)

    LAYOUTS[seed % len(LAYOUTS)](world, Reference(model, batch, loss_fn), model, batch)
