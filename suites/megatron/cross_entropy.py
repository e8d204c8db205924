"""Cross-entropy over logits that stay sharded by vocabulary."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.gpt.data import IGNORED
from pytest_distparallel.suites.megatron import mappings


def vocab_parallel_cross_entropy(
    logits: Tensor, targets: Tensor, group: ProcessGroup, vocabulary: int, smoothing: float = 0.0
) -> Tensor:
    """Each target's loss, on every rank. Columns from `vocabulary` on are padding."""
    width = logits.shape[-1]
    columns = group.rank() * width + torch.arange(width, device=logits.device)
    padding = columns >= vocabulary
    logits = logits.float().masked_fill(padding, -torch.inf)

    largest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    shifted = logits - largest

    terms = [
        shifted.exp(),
        shifted.masked_fill(columns != targets.unsqueeze(-1), 0),
        shifted.masked_fill(padding, 0),
    ]
    exponentials, chosen, total = mappings.leave(torch.stack(terms).sum(-1), group)
    losses = exponentials.log() - (1 - smoothing) * chosen - smoothing * total / vocabulary
    return losses.masked_fill(targets == IGNORED, 0)
