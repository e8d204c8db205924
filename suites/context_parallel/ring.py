"""Ring attention (Liu, Zaharia and Abbeel, 2023), with FlashAttention's backward pass.

Queries stay where they are, and blocks of keys and values go round the ring. In the subscripts,
b is a row, h a key head, g one of its query heads, q and k are positions, and d is a feature.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, einsum
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.context_parallel.split import Split


def ring_attention(
    split: Split, query: Tensor, key: Tensor, value: Tensor, *, causal: bool, scale: float
) -> Tensor:
    """`attend`, on this rank's positions."""
    # In 16 bits the running sums would be rounded again at every hop.
    wide = torch.promote_types(query.dtype, torch.float32)
    grouped = query.unflatten(1, (key.shape[1], -1)).to(wide) * scale
    mixed = _Ring.apply(grouped, torch.stack([key, value]).to(wide), split, causal)
    return mixed.flatten(1, 2).to(query.dtype)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, block: Tensor, split: Split, causal: bool) -> Tensor:
        numerator = torch.zeros_like(query)
        denominator = torch.zeros_like(query[..., :1])
        # Finite from the first step on, since every query sees itself.
        peak = torch.full_like(denominator, -torch.inf)
        for owner, (key, value) in circulate(block, split.group):
            scores = block_scores(query, key, split, owner, causal)
            earlier_peak, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay = (scores - peak).exp(), (earlier_peak - peak).exp()
            numerator = decay * numerator + einsum("bhgqk,bhkd->bhgqd", weights, value)
            denominator = decay * denominator + weights.sum(-1, keepdim=True)
        mixed = numerator / denominator
        ctx.save_for_backward(query, block, mixed, peak + denominator.log())
        ctx.split, ctx.causal = split, causal
        return mixed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, block, mixed, log_denominator = ctx.saved_tensors
        split, d_mixed = ctx.split, gradients[0]
        d_query, d_block = torch.zeros_like(query), torch.zeros_like(block)
        mean_d_weights = (d_mixed * mixed).sum(-1, keepdim=True)
        for owner, (key, value) in circulate(block, split.group):
            weights = (block_scores(query, key, split, owner, ctx.causal) - log_denominator).exp()
            d_scores = weights * (einsum("bhgqd,bhkd->bhgqk", d_mixed, value) - mean_d_weights)
            d_query += einsum("bhgqk,bhkd->bhgqd", d_scores, key)
            d_block[0] += einsum("bhgqk,bhgqd->bhkd", d_scores, query)
            d_block[1] += einsum("bhgqk,bhgqd->bhkd", weights, d_mixed)
            # The gradient follows its block, and the last hop brings it home.
            d_block = pass_on(d_block, split.group)()
        return d_query, d_block, None, None


def block_scores(query: Tensor, key: Tensor, split: Split, owner: int, causal: bool) -> Tensor:
    """This rank's queries against the keys of rank `owner`."""
    scores = einsum("bhgqd,bhkd->bhgqk", query, key)
    if not causal:
        return scores
    is_later = split.positions(owner) > split.own_positions[:, None]
    return scores.masked_fill(is_later.to(scores.device), -torch.inf)


def circulate(block: Tensor, group: ProcessGroup) -> Iterator[tuple[int, Tensor]]:
    """Each rank and its block, this one first. The next block travels while one is in use."""
    owner = group.rank()
    for _ in range(group.size() - 1):
        receive = pass_on(block, group)
        yield owner, block
        owner, block = (owner - 1) % group.size(), receive()
    yield owner, block


def pass_on(x: Tensor, group: ProcessGroup) -> Callable[[], Tensor]:
    """Start sending to the next rank. Call the result to wait for the previous rank's tensor."""
    if group.size() == 1:
        return lambda: x
    ranks, here = dist.get_process_group_ranks(group), group.rank()
    sent, received = x.contiguous(), x.new_empty(x.shape)
    # As one batch: under NCCL, ranks that all send first would wait for one another.
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, sent, ranks[(here + 1) % len(ranks)], group),
            dist.P2POp(dist.irecv, received, ranks[here - 1], group),
        ]
    )

    def receive() -> Tensor:
        for work in works:
            work.wait()
        return received

    return receive
