"""Finding the first module whose output diverges, with nothing declared about the outputs."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard
from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.gpt import TensorParallel

pytestmark = pytest.mark.world(4)
FIRST = "^the first module whose output diverges is "


def prepare(world, **options):
    config = GPTConfig.fitting(tp=world.size, **options)
    model, batch = make_model(config, world.device), make_batch(config, world.device, rows=4)
    return model, batch, Reference(model, batch, loss_fn)


def scale_output(module, factor):
    module.register_forward_hook(lambda _, args, output: output * factor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dtensor_with_sequence_parallelism(world, dtype):
    model, _, reference = prepare(world, dtype=dtype)
    shard(model, world.mesh(tp=-1), sequence_parallel=True)
    reference.assert_modules_match(model)

    if world.rank == 2:
        scale_output(model.blocks[1].mlp.up, 3)
    with pytest.raises(WrongResult, match=FIRST + r"blocks\.1\.mlp\.up on rank 2 \(exactly 3x\)"):
        reference.assert_modules_match(model)


def test_fused_padded_and_microbatched_outputs(world):
    mesh = world.mesh(dp=2, tp=2)
    model, batch, reference = prepare(world, fused_qkv=True)
    TensorParallel(model.config, mesh.get_group("tp")).shard(model)
    microbatches = batch.split(2)[mesh["dp"].get_local_rank()].split(2)

    def forward():
        return [model(microbatch.tokens) for microbatch in microbatches]

    reference.assert_modules_match(model, forward)
    scale_output(model.blocks[0].attention.output, 2)
    with pytest.raises(WrongResult, match=FIRST + r"blocks\.0\.attention\.output on ranks 0-3"):
        reference.assert_modules_match(model, forward)


def test_ranks_that_all_compute_the_same_slice(world):
    model, batch, reference = prepare(world)
    with pytest.raises(WrongResult, match=FIRST + r"embed\.tokens .*produce only 25% of it"):
        reference.assert_modules_match(model, partial(model, batch.tokens[:1]))


def test_partial_sums_inside_a_module_that_is_right(world):
    model, _, reference = prepare(world)
    mesh, mlp = world.mesh(tp=-1), model.blocks[0].mlp
    scale_output(mlp.down, 1 / 4)
    mlp.register_forward_hook(lambda _, args, output: mappings.leave(output, mesh.get_group()))
    reference.assert_modules_match(model)

    scale_output(mlp, 2)
    with pytest.raises(WrongResult, match=FIRST + r"blocks\.0\.mlp on"):
        reference.assert_modules_match(model, shards={"*.0.mlp.down": (mesh, [Partial()])})


def test_the_gradient_check_offers_and_makes_the_search(world):
    model, batch, reference = prepare(world)
    model.blocks[1].attention.layer = 0
    loss = loss_fn(model, batch)
    loss.backward()

    check = partial(reference.assert_matches, model, loss, replicated=True)
    with pytest.raises(WrongResult, match="Pass forward="):
        check()
    with pytest.raises(WrongResult, match=r"output diverges is blocks\.1\.attention\.output on"):
        check(forward=partial(model, batch.tokens))


def test_a_forward_that_never_calls_the_model(world):
    _, _, reference = prepare(world)
    with pytest.raises(CannotCompare, match="no module of the reference gave a comparable output"):
        reference.assert_modules_match(nn.Identity(), lambda: None)
