"""Each parallel layer gives its dense layer's loss, weight gradients and input gradient."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Shard

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.model import randomize
from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from pytest_distparallel.suites.megatron.mappings import FEATURES, SEQUENCE


def loss_fn(layer, x):
    return layer(x).float().square().mean()


def make_linear(world, dtype=torch.float32):
    dense = nn.Linear(5 * world.size, 7 * world.size)
    randomize(dense)
    x = torch.randn(2, 3 * world.size, 5 * world.size).to(world.device, dtype)
    return dense.to(world.device, dtype), x.requires_grad_()


@pytest.mark.parametrize("overlap", [False, True], ids=["blocking", "overlapped"])
def test_column_parallel_linear(world, group, dtype, overlap):
    dense, x = make_linear(world, dtype)
    reference = Reference(dense, x, loss_fn)

    layer = ColumnParallelLinear(dense, group, gather_output=True, overlap=overlap)
    loss = loss_fn(layer, x)
    loss.backward()

    rows = (group, [Shard(0)])
    reference.assert_matches(layer, loss, batch=x, shards={"weight": rows, "bias": rows})


def test_column_parallel_linear_takes_a_split_sequence(world, group, dtype):
    dense, x = make_linear(world, dtype)
    reference = Reference(dense, x, loss_fn)

    layer = ColumnParallelLinear(dense, group, gather_output=True, sequence_parallel=True)
    part = mappings.own_slice(x.detach(), group, SEQUENCE).requires_grad_()
    loss = loss_fn(layer, part)
    loss.backward()

    shards = {"batch": (group, [Shard(SEQUENCE)]), "*": (group, [Shard(0)])}
    reference.assert_matches(layer, loss, batch=part, shards=shards)


def test_row_parallel_linear(world, group, dtype):
    dense, x = make_linear(world, dtype)
    reference = Reference(dense, x, loss_fn)

    layer = RowParallelLinear(dense, group, split_input=True)
    loss = loss_fn(layer, x)
    loss.backward()

    reference.assert_matches(layer, loss, batch=x, shards={"weight": (group, [Shard(1)])})


def test_row_parallel_linear_gives_a_split_sequence(world, group, dtype):
    dense, x = make_linear(world, dtype)
    reference = Reference(dense, x, loss_fn)

    layer = RowParallelLinear(dense, group, sequence_parallel=True)
    part = mappings.own_slice(x.detach(), group, FEATURES).requires_grad_()
    share = loss_fn(layer, part) / world.size
    share.backward()

    terms = (group, [Partial()])
    shards = {"weight": (group, [Shard(1)]), "batch": (group, [Shard(2)]), "bias": terms}
    reference.assert_matches(layer, share, batch=part, shards={**shards, "loss": terms})


def test_vocab_parallel_embedding(world, group, dtype):
    vocabulary = 3 * world.size + 1
    dense = nn.Embedding(vocabulary, 6).to(world.device, dtype)
    tokens = (torch.randperm(2 * vocabulary) % vocabulary).view(2, -1).to(world.device)
    reference = Reference(dense, tokens, loss_fn)

    layer = VocabParallelEmbedding(dense, group)
    loss = loss_fn(layer, tokens)
    loss.backward()

    shards = {"weight": (group, [Shard(0)], lambda padded: padded[:vocabulary])}
    reference.assert_matches(layer, loss, shards=shards)


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear], ids=["column", "row"])
def test_shards_start_as_slices_of_one_master_weight(world, group, kind, dtype):
    dense, _ = make_linear(world, dtype)
    dim = 0 if kind is ColumnParallelLinear else 1

    whole = mappings.all_gather(kind(dense, group).weight.detach(), group, dim)

    if not torch.equal(whole, dense.weight):
        raise WrongResult(f"the shards of {kind.__name__} do not make up the master weight")


def test_overlap_with_sequence_parallelism_is_refused(world, group):
    dense, _ = make_linear(world)
    with pytest.raises(ValueError, match="no all-reduce to overlap"):
        ColumnParallelLinear(dense, group, overlap=True, sequence_parallel=True)
