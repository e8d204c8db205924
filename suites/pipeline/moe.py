"""A mixture-of-experts GPT whose layers pass on a pair: hidden states and the balancing loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pytest_distparallel.suites.gpt.data import token_loss
from pytest_distparallel.suites.gpt.model import GPT, MLP, GPTConfig, randomize
from pytest_distparallel.suites.gpt.staging import Stage

EXPERTS = 3
EXPERTS_PER_TOKEN = 2
EXPERT_INTERVAL = 2


class Experts(nn.Module):
    """Returns the mixed output, and for each row how unevenly it loads the experts."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.router = nn.Linear(config.width, EXPERTS)
        self.experts = nn.ModuleList(MLP(config) for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.router(x).softmax(-1)
        chosen = torch.zeros_like(scores).scatter(-1, scores.topk(EXPERTS_PER_TOKEN).indices, 1)
        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        mixed = (outputs * (scores * chosen).unsqueeze(-2)).sum(-1)
        # Per row, so that it does not depend on how the batch is cut into microbatches.
        return mixed, EXPERTS * (chosen.mean(1) * scores.mean(1)).sum(-1)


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
            if isinstance(block.mlp, Experts):
                update, imbalance = update
                balance = balance + imbalance
            x = x + update
        return self.head(self.norm(x)) if self.is_last else x, balance


def add_experts(model: GPT) -> None:
    """Give experts to every second layer, counting from one."""
    device = model.head.weight.device
    for number, block in enumerate(model.blocks, 1):
        if number % EXPERT_INTERVAL == 0:
            block.mlp = Experts(model.config).to(device)
    randomize(model)


def make_moe_stage(model: GPT, index: int, count: int) -> MoEStage:
    layers = model.config.layers // count
    return MoEStage(model, range(index * layers, (index + 1) * layers))


def moe_loss(
    output: tuple[Tensor, Tensor], targets: Tensor, count: float, *, coefficient: float
) -> Tensor:
    logits, balance = output
    # Scaled before the sum, whose own gradient is a broadcast view that stages cannot send.
    return token_loss(logits, targets, count) + (coefficient / count * balance).sum()
