"""Each mapping does one thing to values and its partner to gradients, in groups of every size."""

from functools import partial

import pytest
import torch

from pytest_distparallel import WrongResult
from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.mappings import FEATURES, SEQUENCE


def unchanged(tensors, rank):
    return tensors[rank]


def summed(tensors, rank):
    return sum(tensors)


def sliced(dim, tensors, rank):
    return tensors[rank].chunk(len(tensors), dim)[rank]


def joined(dim, tensors, rank):
    return torch.cat(tensors, dim)


def summed_and_sliced(tensors, rank):
    return sum(tensors).chunk(len(tensors), SEQUENCE)[rank]


# name: (arguments, what happens to the ranks' values, what happens to their gradients)
PAIRS = {
    "enter": ([], unchanged, summed),
    "leave": ([], summed, unchanged),
    "split": ([FEATURES], partial(sliced, FEATURES), partial(joined, FEATURES)),
    "gather": ([FEATURES], partial(joined, FEATURES), partial(sliced, FEATURES)),
    "enter_from_sequence": ([], partial(joined, SEQUENCE), summed_and_sliced),
    "leave_to_sequence": ([], summed_and_sliced, partial(joined, SEQUENCE)),
}


def per_rank(shape, count, device, dtype):
    """Small whole numbers, whose sums are exact, stored transposed."""
    tensors = [torch.randint(-9, 10, shape[::-1]) for _ in range(count)]
    return [tensor.to(device, dtype).permute(2, 1, 0) for tensor in tensors]


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_gradients(world, name, dtype):
    arguments, forward, backward = PAIRS[name]
    for size in (size for size in range(1, world.size + 1) if world.size % size == 0):
        group = world.mesh(dp=-1, tp=size).get_group("tp")
        rank = group.rank()
        values = per_rank((2, 3 * size, 5 * size), size, world.device, dtype)
        x = values[rank].detach().requires_grad_()

        y = getattr(mappings, name)(x, group, *arguments)
        gradients = per_rank(y.shape, size, world.device, dtype)
        y.backward(gradients[rank])

        if not torch.equal(y, forward(values, rank)):
            raise WrongResult(f"{name} gave the wrong values in a group of {size}")
        if not torch.equal(x.grad, backward(gradients, rank)):
            raise WrongResult(f"{name} gave the wrong gradient in a group of {size}")


def test_uneven_split_is_refused(world, group):
    if world.size == 1:
        pytest.skip("one rank divides every size")
    with pytest.raises(ValueError, match=f"make it a multiple of {world.size}"):
        mappings.split(torch.ones(2, world.size + 1, device=world.device), group, FEATURES)
