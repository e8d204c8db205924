"""A reduction of a DTensor is that of the whole tensor, not a reduction of the ranks' results."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from pytest_distparallel.parity import Reference

DTYPES = ["float32", "bfloat16"]


@pytest.mark.parametrize("dtype_name", DTYPES)
def test_mean_of_uneven_shards(world, dtype_name):
    world.require(*{dtype_name} - {"float32"})
    # The last rank gets one row and the others three, and later rows are larger.
    rows = torch.arange(3 * world.size - 2).unsqueeze(1) ** 2 + torch.rand(5)
    whole = rows.to(world.device, getattr(torch, dtype_name))
    reference = Reference(nn.Identity(), whole, lambda _, x: {"mean": x.mean()})

    sharded = distribute_tensor(whole, world.mesh(tp=-1), [Shard(0)])

    reference.assert_outputs_match([], {"mean": sharded.mean()})


@pytest.mark.parametrize("dtype_name", DTYPES)
def test_norm_of_a_partial_sum(world, dtype_name):
    world.require(*{dtype_name} - {"float32"})
    terms = torch.randn(world.size, 7).to(world.device, getattr(torch, dtype_name))
    reference = Reference(nn.Identity(), terms, lambda _, x: {"norm": x.sum(0).norm()})

    partial = DTensor.from_local(terms[world.rank], world.mesh(tp=-1), [Partial()])

    reference.assert_outputs_match([], {"norm": partial.norm()})
