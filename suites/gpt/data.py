"""Batches for the GPT, and its loss."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_distparallel.suites.gpt.model import GPTConfig

IGNORED = -100


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    targets: Tensor

    @property
    def count(self) -> int:
        """How many targets count towards the loss."""
        return int((self.targets != IGNORED).sum())

    def split(self, parts: int) -> list[Batch]:
        """Consecutive rows, for microbatches or data-parallel ranks."""
        pairs = zip(self.tokens.tensor_split(parts), self.targets.tensor_split(parts), strict=True)
        return [Batch(tokens, targets) for tokens, targets in pairs]


def make_batch(config: GPTConfig, device: torch.device, rows: int = 3, seed: int = 0) -> Batch:
    """Random text, the same on every rank.

    Later rows ignore more of their targets, so a mean of the parts' means is not the mean.
    """
    generator = torch.Generator().manual_seed(seed)
    text = torch.randint(config.vocabulary, (rows, config.context + 1), generator=generator)
    lengths = torch.linspace(config.context, 2, rows).round()
    targets = text[:, 1:].masked_fill(torch.arange(config.context) >= lengths[:, None], IGNORED)
    return Batch(text[:, :-1].contiguous().to(device), targets.to(device))


def token_loss(logits: Tensor, targets: Tensor, count: float) -> Tensor:
    """These rows' share of a mean over `count` targets. The shares of a batch add up."""
    total = F.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )
    return total / count


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    """The mean cross-entropy of the targets that count."""
    return token_loss(model(batch.tokens), batch.targets, batch.count)
