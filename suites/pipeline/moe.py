"""A mixture-of-experts GPT whose loss does not depend on how the batch is cut into microbatches."""

from __future__ import annotations

from pytest_distparallel.suites.gpt.experts import Mixture
from pytest_distparallel.suites.gpt.model import GPT, GPTConfig, randomize

EXPERTS = 3
EXPERT_INTERVAL = 2


class Experts(Mixture):
    """Balances each row by itself."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config, EXPERTS, per_row=True)


def add_experts(model: GPT) -> None:
    """Give experts to every second layer, counting from one."""
    device = model.head.weight.device
    for number, block in enumerate(model.blocks, 1):
        if number % EXPERT_INTERVAL == 0:
            block.mlp = Experts(model.config).to(device)
    randomize(model)
