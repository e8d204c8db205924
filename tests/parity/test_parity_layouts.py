"""Every way of spreading a model matches when it is right, and fails when one rank is not."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from parity_models import backward, fsdp, make_mlp, make_rows, sgd, squares
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Fused, Reference, protocol
from pytest_distparallel.suites.gpt.model import randomize
from pytest_distparallel.suites.megatron.layers import ColumnParallelLinear, RowParallelLinear
from pytest_distparallel.tools import sharing

pytestmark = pytest.mark.world(4)


def assert_sees_rank_1(world, check, tensor):
    """`check` passes, and blames rank 1 alone once its part of `tensor` is spoilt."""
    check()
    if world.rank == 1:
        with torch.no_grad():
            (tensor.to_local() if isinstance(tensor, DTensor) else tensor).add_(10)
    with pytest.raises(WrongResult, match=r"^[^\n]* on rank 1\b"):
        check()


def with_dtensor(model, mesh):
    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return {}


def by_hand(model, mesh):
    model.up = ColumnParallelLinear(model.up, mesh.get_group())
    model.down = RowParallelLinear(model.down, mesh.get_group())
    return {"up.*": (mesh, [Shard(0)]), "down.weight": (mesh, [Shard(1)])}


@pytest.mark.parametrize("wrap", [DistributedDataParallel, replicate, fsdp])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_data_parallel_wrappers(world, wrap, dtype):
    model, x = make_mlp(dtype), make_rows(dtype)
    model.down.bias.requires_grad_(False)
    reference = Reference(model, x, squares)

    wrapped = wrap(model, mesh=world.mesh(dp=-1)) if wrap is fsdp else wrap(model)
    backward(wrapped, x.chunk(4)[world.rank])

    assert_sees_rank_1(world, partial(reference.assert_matches, wrapped), model.up.weight.grad)


def test_hybrid_sharded_data_parallel(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    fsdp(model, mesh=world.mesh(replicas=2, shards=2))
    backward(model, x.chunk(4)[world.rank])
    assert_sees_rank_1(world, partial(reference.assert_matches, model), model.down.weight.grad)


@pytest.mark.parametrize("shard", [with_dtensor, by_hand])
@pytest.mark.parametrize("compute_dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_fsdp_over_tensor_parallelism(world, shard, compute_dtype):
    mesh = world.mesh(dp=2, tp=2)
    model, batches = make_mlp(), [make_rows(seed=seed) for seed in range(3)]
    reference = Reference(model, batches[0], squares, compute_dtype=compute_dtype)

    shards = shard(model, mesh["tp"])
    fsdp(model, mesh["dp"], compute_dtype)
    optimizer = sgd(model)
    for x in batches:
        optimizer.zero_grad()
        backward(model, x.chunk(2)[mesh["dp"].get_local_rank()])
        if x is batches[0]:
            reference.assert_matches(model, shards=shards)
        optimizer.step()

    check = partial(reference.assert_weights_match, model, sgd, batches=batches, shards=shards)
    assert_sees_rank_1(world, check, model.up.weight)


@pytest.mark.parametrize("norm_type", [1.0, 2.0, torch.inf])
def test_the_norm_of_dtensor_gradients(world, norm_type):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    with_dtensor(model, world.mesh(tp=-1))
    backward(model, x)

    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()], norm_type)

    reference.assert_grad_norm_matches(norm, norm_type=norm_type)
    with pytest.raises(WrongResult, match="exactly 2x"):
        reference.assert_grad_norm_matches(2 * norm.full_tensor(), norm_type=norm_type)


def test_adam_with_clipping(world):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=0.05)

    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    with_dtensor(model, world.mesh(tp=-1))
    optimizer, losses, norms = adam(model), [], []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(backward(model, x))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()

    check = partial(reference.assert_weights_match, model, adam, steps=4, max_norm=0.1)
    with pytest.raises(WrongResult, match=r"^loss at step 3 is wrong"):
        check(losses=[*losses[:2], losses[3], losses[2]])
    assert_sees_rank_1(world, partial(check, losses=losses, grad_norms=norms), model.down.bias)


def sections(sizes, split):
    return lambda rows, rank: torch.cat([split(part)[rank] for part in rows.split(sizes)])


def chunks(rows):
    return [*rows.chunk(4), rows[:0]]


def spread(rows):
    return rows.tensor_split(4)


CUTS = {
    "uneven": (lambda rows, rank: spread(rows)[rank], [Shard(0)]),
    "arbitrary": (lambda rows, rank: rows.split([1, 20, 0, 9])[rank], [Shard(0)]),
    "fused": (sections(10, spread), [Fused(0, 3)]),
    "strided": (sections(10, spread), [_StridedShard(0, split_factor=3)]),
    "fused_unequal": (sections([16, 8, 6], chunks), [Fused(0, [16, 8, 6])]),
    "fused_unequal_spread": (sections([18, 6, 6], spread), [Fused(0, [18, 6, 6])]),
    "reversed": (lambda rows, rank: spread(rows.flip(0))[rank], [Shard(0)], lambda w: w.flip(0)),
}


@pytest.mark.parametrize("case", CUTS)
def test_tensors_cut_by_hand(world, case):
    cut, *declaration = CUTS[case]
    model, x = make_mlp(hidden=30), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x)
    whole = model.up.weight
    model.up.weight = nn.Parameter(cut(whole.detach(), world.rank))
    model.up.weight.grad = cut(whole.grad, world.rank)

    shards = {"up.weight": (dist.group.WORLD, *declaration)}

    reference.assert_matches(model, shards=shards)
    model.up.weight.grad = model.up.weight.grad.roll(1, 0)
    with pytest.raises(WrongResult, match="right values in the wrong order"):
        reference.assert_matches(model, shards=shards)


def test_outputs_sharded_over_two_dimensions(world):
    mesh = world.mesh(dp=2, tp=2)
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, lambda model, x: (model.up(x), model(x)))

    by_hand(model, mesh["tp"])
    rows = x.chunk(2)[mesh["dp"].get_local_rank()]
    outputs = (model.up(rows), model(rows))

    shards = {"output.0": (mesh, [Shard(0), Shard(1)]), "output.1": (mesh, [Shard(0), Replicate()])}
    check = partial(reference.assert_outputs_match, model, outputs, shards=shards)
    assert_sees_rank_1(world, check, outputs[0])


def test_two_renumbered_stages_on_each_rank(world):
    model, x = nn.Sequential(*(nn.Linear(5, 5) for _ in range(8))), make_rows()
    randomize(model)
    reference = Reference(model, x, squares)

    indices = [world.rank, world.rank + 4]
    stages = [PipelineStage(nn.Sequential(model[i]), i, 8, world.device) for i in indices]
    schedule = ScheduleInterleaved1F1B(stages, 4, loss_fn=lambda y, _: y.square().mean())
    names = [{"0": str(index)} for index in indices]

    def step():
        schedule.step(*[x] * (world.rank == 0), target=x if world.rank == 3 else None)

    reference.assert_modules_match(stages, step, names=names)
    assert_sees_rank_1(
        world, partial(reference.assert_matches, stages, names=names), model[5].weight.grad
    )


def test_a_model_that_keeps_its_process_group(world):
    model, x = make_mlp(), make_rows()
    model.up.group = dist.group.WORLD
    reference = Reference(model, x, squares)
    backward(model, x)
    check = partial(reference.assert_matches, model, replicated=True)
    assert_sees_rank_1(world, check, model.up.bias.grad)


def test_a_rank_may_hold_nothing(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x)
    held = model if world.rank == 1 else []
    assert_sees_rank_1(world, partial(reference.assert_matches, held), model.up.bias.grad)


def test_tensors_and_messages_larger_than_one_collective(world, monkeypatch):
    monkeypatch.setattr(protocol, "IN_FLIGHT", 200)
    monkeypatch.setattr(sharing, "FIRST_FRAME", 32)
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x)
    check = partial(reference.assert_matches, model, replicated=True)
    assert_sees_rank_1(world, check, model.up.weight.grad[-1, -1:])


def test_a_small_model_takes_three_gathers_of_bytes(world, monkeypatch):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    with_dtensor(model, world.mesh(tp=-1))
    loss, all_gather, sent = backward(model, x), dist.all_gather, []

    def counting(parts, tensor, group):
        sent.append(tensor.dtype)
        all_gather(parts, tensor, group)

    monkeypatch.setattr(dist, "all_gather", counting)
    reference.assert_matches(model, loss)
    assert sent == [torch.uint8] * 3


@pytest.mark.parametrize(
    ("config", "device"),
    [("cuda:nccl", "cuda"), ("xpu:xccl", "xpu"), ("cuda:nccl,cpu:gloo", "cpu")],
)
def test_bytes_travel_on_a_device_that_the_backend_takes(config, device):
    assert sharing.carrier(config) == torch.device(device)


@pytest.mark.parametrize("as_mesh", [True, False])
def test_each_group_checks_a_model_of_its_own(world, as_mesh):
    # With no parent, since torch 2.8 allows tensor parallelism only on a mesh's last dimension.
    mesh = DeviceMesh.from_group(world.mesh(tp=2, side=2).get_group("tp"), world.device.type)
    side = world.rank % 2
    model, x = make_mlp(hidden=12 + 2 * side), make_rows(seed=side)
    reference = Reference(model, x, squares, group=mesh if as_mesh else mesh.get_group())
    with_dtensor(model, mesh)
    loss = backward(model, x)
    reference.assert_matches(model, loss)

    if side == 1:
        reference.assert_modules_match(model)
        model.up.weight.grad.to_local().mul_(world.rank)
        with pytest.raises(WrongResult, match=r"up\.weight on rank 3\n"):
            reference.assert_matches(model, loss)
        with pytest.raises(CannotCompare, match=r"^rank 3: loss must be one number"):
            reference.assert_matches(model, loss if world.rank == 1 else "loss")


def test_a_rank_outside_the_group_is_refused_at_once(world):
    group = dist.new_group([1, 2])
    if world.rank not in (1, 2):
        with pytest.raises(CannotCompare, match="only on the group's own ranks"):
            Reference(make_mlp(), make_rows(), squares, group=group)
