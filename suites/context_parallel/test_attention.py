"""Attention on a split sequence gives the unsharded output, and gradients of Q, K and V."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Shard

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.context_parallel.split import Split
from pytest_distparallel.suites.context_parallel.ulysses import POSITIONS, ulysses_attention
from pytest_distparallel.suites.gpt.model import attend


class Core(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.attend, self.causal = attend, causal

    def forward(self, inputs):
        return self.attend(**inputs, causal=self.causal, scale=0.3)


def make_inputs(world, length, heads, key_heads):
    counts = {"query": heads, "key": key_heads, "value": key_heads}
    return {
        name: torch.randn(3, count, length, 5).to(world.device).requires_grad_()
        for name, count in counts.items()
    }


def squared(core, inputs):
    return core(inputs).square().sum()


def assert_attention_matches(attention, split, inputs, causal=True):
    core = Core(causal)
    reference = Reference(core, inputs, squared)

    core.attend = partial(attention, split)
    own = {name: split.take(x.detach(), POSITIONS).requires_grad_() for name, x in inputs.items()}
    loss = squared(core, own)
    loss.backward()

    by_position = (split.group, [Shard(POSITIONS)], partial(split.to_text_order, dim=POSITIONS))
    shards = {"loss": (split.group, [Partial()]), "batch.*": by_position}
    reference.assert_matches(core, loss, batch=own, shards=shards, replicated=True)
    reference.assert_modules_match(core, lambda: core(own), shards={"output": by_position})


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_output_and_gradients_match(world, group, attention, zigzag, causal):
    split = Split(group, 6 * world.size, zigzag)
    inputs = make_inputs(world, split.length, heads=2 * world.size, key_heads=2 * world.size)

    assert_attention_matches(attention, split, inputs, causal)


@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_grouped_queries_match(world, group, attention, key_heads):
    split = Split(group, 6 * world.size, zigzag=True)
    inputs = make_inputs(world, split.length, heads=6 * world.size, key_heads=key_heads)

    assert_attention_matches(attention, split, inputs)


def test_ulysses_refuses_heads_that_the_ranks_cannot_share(world, group):
    if world.size == 1:
        pytest.skip("one rank divides every size")
    inputs = make_inputs(world, 2, heads=world.size + 1, key_heads=1)

    with pytest.raises(ValueError, match=f"make them a multiple of {world.size}"):
        ulysses_attention(Split(group, 2 * world.size), **inputs, causal=True, scale=1)
