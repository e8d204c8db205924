"""A mixture-of-experts GPT with no distributed code in it.

Its layers pass on a pair: hidden states, and each row's share of the balancing loss.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_distparallel.suites.gpt.data import token_loss
from pytest_distparallel.suites.gpt.model import GPT, MLP, GPTConfig
from pytest_distparallel.suites.gpt.staging import Stage

EXPERTS_PER_TOKEN = 2

Expert = Callable[[Tensor], Tensor]


def run_experts(experts: Sequence[Expert], tokens: Tensor, chosen: Tensor) -> Tensor:
    """Each token through the expert whose index is at its place in `chosen`.

    An expert with no tokens runs too. That gives it a gradient, of zeros, and keeps whatever
    communicates on its way in step with the other ranks.
    """
    order = chosen.flatten().argsort(stable=True)
    loads = F.one_hot(chosen.flatten(), len(experts)).sum(0).tolist()
    shares = tokens.flatten(0, -2)[order].split(loads)
    outputs = torch.cat([expert(share) for expert, share in zip(experts, shares, strict=True)])
    return outputs[order.argsort().view_as(chosen)]


class SeparateExperts(nn.ModuleList):
    """A module for each expert."""

    def forward(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        return run_experts(list(self), tokens, chosen)


class StackedExperts(nn.Module):
    """The same weights, stacked along a first dimension that counts the experts."""

    def __init__(self, experts: Sequence[MLP]) -> None:
        super().__init__()
        for name, _ in experts[0].named_parameters():
            stack = torch.stack([expert.get_parameter(name) for expert in experts])
            self.register_parameter(name.replace(".", "_"), nn.Parameter(stack.detach()))

    def forward(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        return run_experts(self.unstack(), tokens, chosen)

    def unstack(self, read: Callable[[Any], Tensor] = lambda stack: stack) -> list[Expert]:
        """A function for each expert in the tensors that `read` makes of the weights."""
        stacks = self.up_weight, self.up_bias, self.down_weight, self.down_bias
        return [partial(_mlp, *weights) for weights in zip(*map(read, stacks), strict=True)]


def _mlp(up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor, x: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


class Loads(nn.Module):
    """How many tokens chose each expert, in the whole batch or in each row."""

    def __init__(self, count: int, per_row: bool) -> None:
        super().__init__()
        self.count, self.per_row = count, per_row

    def forward(self, chosen: Tensor) -> Tensor:
        return F.one_hot(chosen, self.count).sum((1, 2) if self.per_row else (0, 1, 2))


class Mixture(nn.Module):
    """Returns the mixed output, and for each row how much it favours the loaded experts."""

    preference: Tensor
    """Sways the choice of experts, but not their weights in the mix."""

    def __init__(
        self, config: GPTConfig, count: int, *, stacked: bool = False, per_row: bool = False
    ) -> None:
        super().__init__()
        self.count = count
        self.router = nn.Linear(config.width, count)
        experts = [MLP(config) for _ in range(count)]
        self.experts = StackedExperts(experts) if stacked else SeparateExperts(experts)
        self.loads = Loads(count, per_row)
        self.register_buffer("preference", torch.zeros(count), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.router(x).softmax(-1)
        chosen = (scores + self.preference).topk(EXPERTS_PER_TOKEN).indices
        outputs = self.experts(x.unsqueeze(-2).expand(*chosen.shape, -1), chosen)
        loads = self.loads(chosen).to(scores.dtype)
        frequencies = EXPERTS_PER_TOKEN * loads / loads.sum(-1, keepdim=True)
        imbalance = self.count * (frequencies * scores.mean(1)).sum(-1)
        return (outputs * scores.gather(-1, chosen).unsqueeze(-1)).sum(-2), imbalance


class MoEStage(Stage):
    """Consecutive layers of the model. All of them together are the unsplit model."""

    def forward(self, x: Tensor, balance: Tensor | None = None) -> Any:
        if self.is_first:
            x = self.embed(x)
        if balance is None:
            balance = x.new_zeros(len(x))
        block: Any
        for block in self.blocks.values():
            x = x + block.attention(block.attention_norm(x))
            update = block.mlp(block.mlp_norm(x))
            if isinstance(block.mlp, Mixture):
                update, imbalance = update
                balance = balance + imbalance
            x = x + update
        return self.head(self.norm(x)) if self.is_last else x, balance


def make_moe_stage(model: GPT, index: int, count: int) -> MoEStage:
    layers = model.config.layers // count
    return MoEStage(model, range(index * layers, (index + 1) * layers))


def mixtures(model: nn.Module) -> list[Mixture]:
    return [module for module in model.modules() if isinstance(module, Mixture)]


def moe_loss(
    output: tuple[Tensor, Tensor], targets: Tensor, count: float, *, coefficient: float
) -> Tensor:
    logits, balance = output
    # Scaled before the sum, whose own gradient is a broadcast view that stages cannot send.
    return token_loss(logits, targets, count) + (coefficient / count * balance).sum()
