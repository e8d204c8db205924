"""The rest of a Megatron-style step: accumulation, data parallelism and clipping."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.gpt.data import Batch
from pytest_distparallel.suites.gpt.staging import Stage
from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.gpt import TensorParallel
from pytest_distparallel.suites.megatron.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)


def accumulate(
    model: nn.Module, batch: Batch, microbatches: int, tp: TensorParallel, dp: ProcessGroup
) -> Tensor:
    """Leaves the whole batch's gradients on every rank, and returns its loss."""
    # One divisor for all, since a mean of means would weigh short rows too much.
    losses, count = [], batch.count / dp.size()
    for microbatch in batch.split(dp.size())[dp.rank()].split(microbatches):
        loss = tp.token_loss(model(microbatch.tokens), microbatch.targets, count)
        loss.backward()
        losses.append(loss.detach())
    tp.sum_partial_gradients(model)
    mappings.sum_gradients(model.parameters(), dp, scale=1 / dp.size())
    return mappings.all_reduce(torch.stack(losses).sum(), dp) / dp.size()


def counted_parameters(model: nn.Module, tp: ProcessGroup) -> list[Tensor]:
    """This rank's part of the global norm, in which every weight must count once."""
    sharded: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, (ColumnParallelLinear, VocabParallelEmbedding)):
            sharded.update(module.parameters())
        elif isinstance(module, RowParallelLinear):
            sharded.add(module.weight)
    is_copy = isinstance(model, Stage) and model.config.tied and not model.is_first
    return [
        parameter
        for name, parameter in model.named_parameters()
        if (parameter in sharded or tp.rank() == 0) and not (is_copy and name == "head.weight")
    ]


def gradient_norm(model: nn.Module, tp: ProcessGroup, pp: ProcessGroup | None = None) -> Tensor:
    gradients = [p.grad for p in counted_parameters(model, tp) if p.grad is not None]
    squares = torch.stack([gradient.float().square().sum() for gradient in gradients]).sum()
    for group in [tp] if pp is None else [tp, pp]:
        squares = mappings.all_reduce(squares, group)
    return squares.sqrt()


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def clip(
    model: nn.Module, max_norm: float, tp: ProcessGroup, pp: ProcessGroup | None = None
) -> Tensor:
    """Clips the global gradient norm, and returns what it was."""
    norm = gradient_norm(model, tp, pp)
    factor = clip_factor(norm, max_norm)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(factor)
    return norm
