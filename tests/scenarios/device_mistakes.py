"""Mistakes that pass on CPU and fail on a GPU, each beside its correction. For two ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.parametrize("fixed", [False, True], ids=["faulty", "fixed"])


@pytest.fixture
def x(world):
    return torch.ones(2, 4, device=world.device)


def test_positions_on_the_cpu(world, x, fixed):
    embedding = nn.Embedding(4, 3).to(world.device)
    positions = torch.arange(4, device=x.device if fixed else None)
    assert embedding(positions).shape == (4, 3)  # at fault


def test_mask_on_the_cpu(x, fixed):
    mask = torch.ones(2, 4, dtype=torch.bool, device=x.device if fixed else None).triu(1)
    assert x.masked_fill(mask, 0).sum() == 3  # at fault


def test_attribute_that_is_no_buffer(world, x, fixed):
    module = nn.Module()
    module.scale = nn.Buffer(torch.ones(4)) if fixed else torch.ones(4)
    assert (x * module.to(world.device).scale).sum() == 8  # at fault


def test_layers_in_a_plain_list(world, x, fixed):
    module = nn.Module()
    module.layers = (nn.ModuleList if fixed else list)([nn.Linear(4, 3)])
    assert module.to(world.device).layers[0](x).shape == (2, 3)  # at fault


def test_accumulator_on_the_cpu(x, fixed):
    total = torch.zeros((), device=x.device if fixed else None)
    total += x.sum()  # at fault
    assert total == 8


def test_cpu_tensor_in_a_backward_pass(x, fixed):
    def scale(gradient):
        return gradient * torch.ones(4, device=x.device if fixed else None)  # at fault

    x.requires_grad_().register_hook(scale)
    x.sum().backward()
    assert x.grad.sum() == 8


def test_generator_of_the_cpu(x, fixed):
    generator = torch.Generator(x.device if fixed else "cpu")
    assert x.normal_(generator=generator).std() > 0  # at fault


def test_numpy_of_a_device_tensor(x, fixed):
    assert (x.cpu() if fixed else x).numpy().sum() == 8  # at fault


def test_product_of_integers(x, fixed):
    counts = x if fixed else x.long()
    assert (counts @ counts.T).sum() == 16  # at fault


def test_index_error_is_caught_and_forgotten(x, fixed):
    index = torch.tensor([7], device=x.device)
    if not fixed or index.max() < len(x):
        with pytest.raises((IndexError, RuntimeError)):
            F.embedding(index, x).cpu()
    assert x.sum() == 8  # at fault


def test_first_device_on_every_rank(world, fixed):
    tensor = torch.ones(1, device=world.device if fixed else f"{world.device.type}:0")
    dist.all_reduce(tensor)  # at fault
    assert tensor.item() == world.size


def test_cpu_tensor_in_a_collective(world, fixed):
    tokens = torch.tensor([3], device=world.device if fixed else None)
    dist.all_reduce(tokens)  # at fault
    assert tokens.item() == 3 * world.size


def test_transposed_tensor_in_a_collective(world, x, fixed):
    gradient = x.T.contiguous() if fixed else x.T
    dist.all_reduce(gradient)  # at fault
    assert gradient.sum() == 8 * world.size


def test_bitwise_reduction(world, fixed):
    flag = torch.tensor([world.rank], device=world.device)
    dist.all_reduce(flag, dist.ReduceOp.MAX if fixed else dist.ReduceOp.BOR)  # at fault
    assert flag.item() == 1


def test_int16_transfer(world, fixed):
    ids = torch.tensor([world.rank], dtype=torch.int32 if fixed else torch.int16)
    ids = ids.to(world.device)
    (dist.recv if world.rank == 0 else dist.send)(ids, 1 - world.rank)  # at fault
    assert ids.item() == 1


def test_receive_from_any_rank(world, x, fixed):
    if world.rank == 0:
        dist.recv(x, 1 if fixed else None)  # at fault
    else:
        dist.send(x * 2, 0)


def test_messages_told_apart_by_their_tags(world, fixed):
    tensors = {tag: torch.full((1,), tag * world.rank, device=world.device) for tag in (1, 2)}
    if world.rank == 0:
        works = [dist.irecv(tensors[tag], 1, tag=tag) for tag in ((1, 2) if fixed else (2, 1))]
    else:
        works = [dist.isend(tensors[tag], 0, tag=tag) for tag in (1, 2)]
    for work in works:
        work.wait()
    assert tensors[1].item() == 1  # at fault


def test_every_rank_sends_first(world, fixed):
    sent, received = torch.ones(2, 1 << 23, device=world.device)
    peer = 1 - world.rank
    if fixed:
        calls = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
        works = dist.batch_isend_irecv(calls)
    else:
        works = [dist.isend(sent, peer), dist.irecv(received, peer)]  # at fault
    for work in works:
        work.wait()
    assert received[0] == 1


def test_group_made_by_its_members_alone(world, fixed):
    if fixed or world.rank == 0:
        dist.new_group([0], use_local_synchronization=not fixed)  # at fault
