"""The two orders in which a fused projection stores Q, K and V.

Per head (GPT-NeoX): q0 k0 v0 q1 k1 v1. Blocked (GPT-2): q0 q1 k0 k1 v0 v1.
"""

from __future__ import annotations

from torch import Tensor


def to_blocked(per_head: Tensor, heads: int) -> Tensor:
    return _swap_groups(per_head, heads, 3, 0)


def to_per_head(blocked: Tensor, heads: int, dim: int = 0) -> Tensor:
    return _swap_groups(blocked, 3, heads, dim)


def by_rank(blocked: Tensor, ranks: int) -> Tensor:
    """Reordered so that each rank's contiguous share is the Q, K and V blocks of its own heads."""
    return _swap_groups(blocked, 3, ranks, 0)


def _swap_groups(tensor: Tensor, outer: int, inner: int, dim: int) -> Tensor:
    dim %= tensor.ndim
    return tensor.unflatten(dim, (outer, inner, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)
