"""Finding the first module whose output diverges, with nothing declared about the outputs."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from parity_models import make_mlp, make_rows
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


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.ModuleDict({str(i): nn.Linear(5, 5) for i in range(count)})
        self.combine = lambda y: y

    def forward(self, x):
        return self.combine(sum(expert(x) for expert in self.experts.values()).detach())


def summed(y):
    dist.all_reduce(y)
    return y


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        (lambda y: summed(y) / 4, r"moe on ranks 0-3 \(exactly 1/4x\)"),
        (lambda y: y, r"moe on ranks 0-3 \(.*a sum is missing\)"),
        (lambda y: summed(y) * (1 + (dist.get_rank() == 2)), "moe on rank 2"),
    ],
    ids=["averaged", "not_summed", "on_one_rank"],
)
def test_a_module_that_holds_only_its_own_experts_is_examined(world, combine, expected):
    model = nn.Sequential()
    model.moe, model.head = Experts(4), nn.Linear(5, 5)
    reference = Reference(model, make_rows(), lambda model, x: model(x))
    model.moe.experts = nn.ModuleDict({str(world.rank): model.moe.experts[str(world.rank)]})
    model.moe.combine = summed
    reference.assert_modules_match(model)

    model.moe.combine = combine
    with pytest.raises(WrongResult, match=FIRST + expected):
        reference.assert_modules_match(model)


@pytest.mark.parametrize("by_argument", [True, False])
def test_a_stage_is_not_blamed_for_being_part_of_a_model(world, by_argument):
    model, x = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))), make_rows()
    reference = Reference(model, x, lambda model, x: model(x))
    stage, received = model[world.rank : world.rank + 1], model[: world.rank](x)
    if by_argument:
        reference.assert_modules_match(stage, partial(stage, received))
    else:
        stage[0].register_forward_pre_hook(lambda *_: received)
        with pytest.raises(CannotCompare, match=r"stages would: output \(ranks 0-2\)"):
            reference.assert_modules_match(stage, partial(stage, x))
        reference.assert_modules_match(stage, partial(stage, x), allow_weak=["output"])


def test_a_stage_that_never_ran_is_missed(world):
    model, x = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))), make_rows()
    reference = Reference(model, x, lambda model, x: model(x))
    stage, received = model[world.rank : world.rank + 1], model[: world.rank](x)
    with pytest.raises(CannotCompare, match=r"No rank ran these modules: 3\."):
        reference.assert_modules_match(stage, lambda: world.rank == 3 or stage(received))


def test_flattened_tokens_are_compared(world):
    model, x = make_mlp(), make_rows().view(4, 2, 5)
    reference = Reference(model, x, lambda model, x: model(x))
    forward = partial(model, x[:, world.rank % 2])
    reference.assert_modules_match(model, forward)
    scale_output(model.activation, 2)
    with pytest.raises(WrongResult, match=FIRST + "activation"):
        reference.assert_modules_match(model, forward)


def test_an_output_that_fits_no_slice_is_never_passed_over(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, lambda model, x: model(x))
    model.activation.register_forward_hook(lambda _, args, output: output.repeat(2, 1))
    model.down.register_forward_pre_hook(lambda _, args: args[0][:8])
    with pytest.raises(CannotCompare, match=r"activation \(shape \(16, 12\) against \(8, 12\)"):
        reference.assert_modules_match(model)
    reference.assert_modules_match(model, allow_weak=["activation"])

    model.register_forward_hook(lambda _, args, output: output.T)
    with pytest.raises(CannotCompare, match=r"fit no slice.*: output"):
        reference.assert_modules_match(model, allow_weak=["activation"])
