"""Megatron-LM's parallel layers on plain collectives. Each takes its share of a dense layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.mappings import FEATURES, SEQUENCE


def cut(
    whole: Tensor, group: ProcessGroup, dim: int, sections: Sequence[int] | None = None
) -> nn.Parameter:
    """This rank's slice of each section, so that fused Q, K and V keep whole heads together."""
    parts = whole.detach().split(list(sections or [whole.shape[dim]]), dim)
    shard = torch.cat([mappings.own_slice(part, group, dim) for part in parts], dim)
    return nn.Parameter(shard, whole.requires_grad)


def pad(whole: Tensor, group: ProcessGroup) -> Tensor:
    """With rows of zeros added, so that the ranks can share a vocabulary equally."""
    zeros = whole.new_zeros(-len(whole) % group.size(), *whole.shape[1:])
    return torch.cat([whole.detach(), zeros]).requires_grad_(whole.requires_grad)


class ColumnParallelLinear(nn.Module):
    """Each rank computes some of the output features."""

    def __init__(
        self,
        dense: nn.Linear,
        group: ProcessGroup,
        *,
        sequence_parallel: bool = False,
        gather_output: bool = False,
        overlap: bool = False,
        padded: bool = False,
        sections: Sequence[int] | None = None,
    ) -> None:
        if overlap and sequence_parallel:
            raise ValueError("sequence parallelism has no all-reduce to overlap: choose one")
        super().__init__()
        self.group, self.sequence_parallel = group, sequence_parallel
        self.gather_output, self.overlap = gather_output, overlap
        self.weight, self.bias = (
            cut(pad(whole, group) if padded else whole, group, 0, sections)
            for whole in (dense.weight, dense.bias)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.overlap:
            y = _OverlappedLinear.apply(x, self.weight, self.group) + self.bias
        else:
            enter = mappings.enter_from_sequence if self.sequence_parallel else mappings.enter
            y = F.linear(enter(x, self.group), self.weight, self.bias)
        return mappings.gather(y, self.group, FEATURES) if self.gather_output else y


class RowParallelLinear(nn.Module):
    """Each rank takes some of the input features. The bias is whole, and is added once."""

    def __init__(
        self,
        dense: nn.Linear,
        group: ProcessGroup,
        *,
        sequence_parallel: bool = False,
        split_input: bool = False,
    ) -> None:
        super().__init__()
        self.group, self.sequence_parallel = group, sequence_parallel
        self.split_input = split_input
        self.weight, self.bias = cut(dense.weight, group, 1), dense.bias

    def forward(self, x: Tensor) -> Tensor:
        if self.split_input:
            x = mappings.split(x, self.group, FEATURES)
        leave = mappings.leave_to_sequence if self.sequence_parallel else mappings.leave
        return leave(F.linear(x, self.weight), self.group) + self.bias


class SharedLinear(nn.Module):
    """Whole on every rank: the one key or value head that all ranks' queries attend to."""

    def __init__(
        self, dense: nn.Linear, group: ProcessGroup, *, sequence_parallel: bool = False
    ) -> None:
        super().__init__()
        self.group, self.sequence_parallel = group, sequence_parallel
        self.weight, self.bias = dense.weight, dense.bias

    def forward(self, x: Tensor) -> Tensor:
        if self.sequence_parallel:
            x = mappings.gather(x, self.group, SEQUENCE)
        return mappings.enter(F.linear(x, self.weight, self.bias), self.group)


class VocabParallelEmbedding(nn.Module):
    """Each rank looks up the tokens in its range of a padded vocabulary."""

    def __init__(self, dense: nn.Embedding, group: ProcessGroup) -> None:
        super().__init__()
        self.group = group
        self.weight = cut(pad(dense.weight, group), group, 0)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens - self.group.rank() * len(self.weight)
        elsewhere = (rows < 0) | (rows >= len(self.weight))
        found = F.embedding(rows.masked_fill(elsewhere, 0), self.weight)
        return mappings.leave(found.masked_fill(elsewhere.unsqueeze(-1), 0), self.group)


class _OverlappedLinear(torch.autograd.Function):
    """Computes the weight's gradient while the input's is being summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.group = group
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight) = gradients, ctx.saved_tensors
        of_input = gradient @ weight
        summing = dist.all_reduce(of_input, group=ctx.group, async_op=True)
        of_weight = gradient.flatten(0, -2).T @ x.flatten(0, -2)
        summing.wait()
        return of_input, of_weight, None
