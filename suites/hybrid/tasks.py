"""The two models that the hybrid tests train, each with its data and its optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import Batch
from pytest_distparallel.suites.gpt.model import GPT, GPTConfig, make_model, randomize
from pytest_distparallel.suites.hybrid import text
from pytest_distparallel.suites.hybrid.training import MAX_NORM, Trainer, adam, sgd


def make_gpt(device: torch.device, tp: int, stages: int, seed: int = 0, **options: Any) -> GPT:
    options = {"vocabulary": text.VOCABULARY, "layers": stages, "tied": True} | options
    return make_model(GPTConfig.fitting(tp, stages, **options), device, seed)


class Transform(nn.LayerNorm):
    """What BERT has in place of a final norm: a dense layer, GELU and then the norm."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.dense = nn.Parameter(torch.empty(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.gelu(F.linear(x, self.dense)))


def make_bert(device: torch.device, tp: int, stages: int) -> GPT:
    """The GPT's layers attending both ways, under BERT's head with its tied decoder."""
    model = make_gpt(device, tp, stages, causal=False)
    model.norm = Transform(model.config.width)
    randomize(model)
    return model.to(device)


@dataclass(frozen=True)
class Task:
    name: str
    make_model: Callable[[torch.device, int, int], GPT]
    make_batch: Callable[[int, int, torch.device, int], Batch]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    sequence_parallel: bool

    def __str__(self) -> str:
        return self.name

    def batches(self, model: GPT, rows: int, steps: int) -> list[Batch]:
        context, device = model.config.context, model.head.weight.device
        return [self.make_batch(rows, context, device, seed) for seed in range(steps)]


GPT_TASK = Task("gpt", make_gpt, text.next_token_batch, sgd, sequence_parallel=True)
BERT_TASK = Task("bert", make_bert, text.masked_token_batch, adam, sequence_parallel=False)


def assert_run_matches(reference: Reference, trainer: Trainer, batches: Sequence[Batch]) -> None:
    """Every step's loss and gradient norm, and the weights at the end."""
    __tracebackhide__ = True
    reference.assert_weights_match(
        trainer.stages,
        trainer.recipe.optimizer,
        batches=batches,
        max_norm=MAX_NORM,
        losses=trainer.losses,
        grad_norms=trainer.grad_norms,
        replicated=trainer.recipe.layout.dp > 1,  # The oracle sees the stages, not DDP around them.
    )
