"""Attention on DTensors whose heads are sharded. The GPT avoids it by using local shards."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.tensor_parallel.modules import bumpy_loss
from pytest_distparallel.suites.tensor_parallel.traffic import costs


@pytest.mark.parametrize("case", ["math-unmasked", "math-causal", "default-causal"])
def test_each_rank_attends_with_its_own_heads(world, mesh, case):
    kernel, mask = case.split("-")
    # One row, since not every version of DTensor can merge rows with sharded heads.
    wholes = [torch.randn(1, 2 * world.size, 5, 8).to(world.device).requires_grad_() for _ in "qkv"]

    def attend(_, qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=mask == "causal")

    with sdpa_kernel(SDPBackend.MATH) if kernel == "math" else nullcontext():
        reference = Reference(nn.Identity(), wholes, lambda _, qkv: bumpy_loss(attend(_, qkv)))
        qkv = [distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_() for x in wholes]
        with costs():
            loss = bumpy_loss(attend(None, qkv))
            loss.backward()

        reference.assert_matches([], loss, batch=qkv)
