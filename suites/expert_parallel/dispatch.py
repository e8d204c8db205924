"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.gpt.experts import Expert, run_experts


def dispatch(own: Sequence[Expert], tokens: Tensor, chosen: Tensor, group: ProcessGroup) -> Tensor:
    """`run_experts`, where each rank of `group` has its `own` equal run of the experts."""
    indices = chosen.flatten()
    owners = indices // len(own)
    order = owners.argsort(stable=True)
    sent, received = exchange_counts(F.one_hot(owners, group.size()).sum(0), group)
    arrived = all_to_all(tokens.flatten(0, -2)[order], sent, received, group)
    wanted = all_to_all(indices[order], sent, received, group)
    results = run_experts(own, arrived, wanted % len(own))
    return all_to_all(results, received, sent, group)[order.argsort().view_as(chosen)]


def exchange_counts(sent: Tensor, group: ProcessGroup) -> tuple[list[int], list[int]]:
    """How many rows this rank has for each rank, and how many each has for it."""
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return sent.tolist(), received.tolist()


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    """Each row's gradient goes back to the rank that the row came from."""
    return _AllToAll.apply(rows, sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradients[0], *ctx.way_back), None, None, None
