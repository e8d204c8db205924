"""Calls that gloo gets right, and whose fate on NCCL may depend on the release. For two ranks."""

import pytest
import torch
import torch.distributed as dist

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@pytest.fixture
def count(world):
    """Makes tensors whose values all differ, so that none can change places unseen."""

    def make(*shape, last=False):
        x = torch.arange(float(torch.Size(shape).numel()), device=world.device).view(shape)
        return x.contiguous(memory_format=torch.channels_last) if last else x

    return make


@pytest.fixture
def last(count):
    return count(2, 3, 4, 5, last=True)


@pytest.fixture
def plain(count):
    return count(2, 3, 4, 5)


def test_one_image(count):
    image = count(4, 5, 3).permute(2, 0, 1).unsqueeze(0)
    wanted = image * 2
    dist.all_reduce(image)  # at fault
    assert torch.equal(image, wanted)


def test_channels_last_on_both_sides(count, last, plain):
    whole, parts = count(4, 3, 4, 5, last=True), [last * 0, last * 0]
    dist.all_gather(parts, last)
    assert all(torch.equal(part, plain) for part in parts)
    all_gather_single(whole, last)
    assert torch.equal(whole, torch.cat([plain, plain]))
    dist.all_reduce(last)
    assert torch.equal(last, plain * 2)


def test_channels_last_into_a_plain_whole(count, last):
    whole = count(4, 3, 4, 5)
    all_gather_single(whole, last)  # at fault
    assert torch.equal(whole, torch.cat([last, last]))


def test_channels_last_into_a_plain_list(last, plain):
    parts = [plain * 0, plain * 0]
    dist.all_gather(parts, last)  # at fault
    assert all(torch.equal(part, plain) for part in parts)


def test_channels_last_gathered_into_a_plain_list(world, last, plain):
    parts = [] if world.rank else [plain * 0, plain * 0]
    dist.gather(last, parts or None)  # at fault
    assert all(torch.equal(part, plain) for part in parts)


def test_reduce_scatter_with_channels_last(last):
    output = last * 0
    dist.reduce_scatter(output, [last.clone(), last.clone()])  # at fault
    assert torch.equal(output, last * 2)


def test_all_gather_into_columns(count):
    whole, x = count(3, 4), count(3, 2)
    dist.all_gather(list(whole.chunk(2, 1)), x)  # at fault
    assert torch.equal(whole, torch.cat([x, x], 1))


def test_reduce_scatter_from_columns(world, count):
    output, columns = count(3, 2), count(3, 4).chunk(2, 1)
    dist.reduce_scatter(output, list(columns))  # at fault
    assert torch.equal(output, columns[world.rank] * 2)


def test_first_dimension_does_not_divide(world, count):
    output = count(3, 4)
    dist.all_to_all_single(output, count(3, 4))  # at fault
    assert torch.equal(output.flatten(), count(2, 6)[world.rank].repeat(2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_transposed_in_a_coalesced_call(count):
    x = count(2, 3).T
    dist.all_reduce_coalesced([x])  # at fault
    assert torch.equal(x, count(2, 3).T * 2)


def test_int16(world):
    x = torch.tensor([world.rank], dtype=torch.int16, device=world.device)
    (dist.send if world.rank else dist.recv)(x, 1 - world.rank)  # at fault
    assert x.item() == 1
