"""DeepSpeed-Ulysses attention (Jacobs et al., 2023).

An all-to-all trades some positions of every head for every position of some heads. Attention
then runs unchanged, and a second all-to-all trades back.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.context_parallel.split import Split
from pytest_distparallel.suites.gpt.model import attend

HEADS, POSITIONS = 1, 2


def ulysses_attention(
    split: Split, query: Tensor, key: Tensor, value: Tensor, *, causal: bool, scale: float
) -> Tensor:
    """`attend`, on this rank's positions."""
    size = split.group.size()
    if query.shape[HEADS] % size:
        raise ValueError(
            f"{size} ranks cannot share {query.shape[HEADS]} heads: "
            f"make them a multiple of {size}, or use ring attention"
        )
    # Ranks whose queries share a key head each need a copy of it.
    copies = size // math.gcd(size, key.shape[HEADS])
    key, value = (x.repeat_interleave(copies, HEADS) for x in (key, value))
    query, key, value = (
        split.to_text_order(_AllToAll.apply(x, split.group, HEADS, POSITIONS), POSITIONS)
        for x in (query, key, value)
    )
    mixed = attend(query, key, value, causal=causal, scale=scale)
    return _AllToAll.apply(split.to_rank_order(mixed, POSITIONS), split.group, POSITIONS, HEADS)


def all_to_all(x: Tensor, group: ProcessGroup, scatter: int, gather: int) -> Tensor:
    """Deal out dimension `scatter`, and join what arrives along `gather`."""
    sent = torch.stack(x.chunk(group.size(), scatter)).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return torch.cat(received.unbind(), gather)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, scatter: int, gather: int) -> Tensor:
        ctx.way_back = group, gather, scatter
        return all_to_all(x, group, scatter, gather)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradients[0], *ctx.way_back), None, None, None
