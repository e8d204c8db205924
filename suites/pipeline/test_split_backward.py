"""A stage's backward pass, whole or split into inputs and weights, agrees with autograd.

The zero-bubble schedules rest on these functions, which torch does not export.
"""

import pytest
import torch
from torch import nn
from torch.distributed.pipelining._backward import (
    stage_backward,
    stage_backward_input,
    stage_backward_weight,
)

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.model import Block, GPTConfig, randomize

pytestmark = pytest.mark.world(1)

CONFIG = GPTConfig()


class SharedWeight(nn.Module):
    """One weight's gradient comes from two places in the graph."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(CONFIG.width, CONFIG.width, bias=False)

    def forward(self, x):
        return self.layer(x).tanh() * self.layer(x.cos())


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight, x + weight

    @staticmethod
    def backward(ctx, of_product, of_sum):
        x, weight = ctx.saved_tensors
        return of_product * weight + of_sum, (of_product * x + of_sum).sum((0, 1))


class SeveralOutputs(nn.Module):
    """The weight meets the input in an operation that has several outputs."""

    def __init__(self, combine):
        super().__init__()
        self.weight, self.combine = nn.Parameter(torch.empty(CONFIG.width)), combine

    def forward(self, x):
        return self.combine(*Fork.apply(x, self.weight))


MODULES = {
    "block": lambda: Block(CONFIG, layer=0),
    "shared_weight": SharedWeight,
    "both_outputs": lambda: SeveralOutputs(torch.mul),
    "one_output_unused": lambda: SeveralOutputs(lambda first, second: second),
}


def loss_fn(module, x):
    return module(x).square().sum()


def prepare(world, name, rows=3):
    module = MODULES[name]().to(world.device)
    randomize(module)
    x = torch.randn(rows, CONFIG.context, CONFIG.width).to(world.device).requires_grad_()
    return module, x, Reference(module, x, loss_fn)


def test_whole_backward_matches(world):
    module, x, reference = prepare(world, "block")
    output = module(x)

    [x.grad] = stage_backward((output,), (2 * output.detach(),), [x])

    reference.assert_matches(module, batch=x)


@pytest.mark.parametrize("name", MODULES)
def test_input_pass_then_weight_pass_match(world, name):
    module, x, reference = prepare(world, name)

    [x.grad], groups = stage_backward_input([loss_fn(module, x)], None, [x], module.parameters())
    assert all(parameter.grad is None for parameter in module.parameters())
    stage_backward_weight(module.parameters(), groups)

    reference.assert_matches(module, batch=x)


def test_deferred_weight_passes_accumulate(world):
    module, x, reference = prepare(world, "block", rows=10)
    rows = [row.detach().requires_grad_() for row in x.split(1)]

    passes = [
        stage_backward_input([loss_fn(module, row)], None, [row], module.parameters())
        for row in rows
    ]
    for _, groups in passes:
        stage_backward_weight(module.parameters(), groups)

    x.grad = torch.cat([gradient for [gradient], _ in passes])
    reference.assert_matches(module, batch=x)
