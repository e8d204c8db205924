"""Recognising the usual ways in which a tensor is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from pytest_distparallel.parity.measures import distance, exact, is_discrete, magnitude
from pytest_distparallel.parity.sharded.layout import Replica


def pattern_of(
    wrong: Replica,
    replicas: Sequence[Replica],
    truth: Tensor,
    allowed: float,
    start: Tensor | None = None,
) -> str:
    """What is notable about `wrong`, one of `replicas`. Weights have a `start` they moved from."""
    value = exact(wrong.value)
    if any(piece.absent for piece in wrong.pieces):
        return "missing: the gradient is None"
    if value.isnan().any():
        return f"NaN in {int(value.isnan().sum())} of {value.numel()} elements"
    if (value.isinf() & (value != truth)).any():
        return f"infinite in {int(value.isinf().sum())} of {value.numel()} elements"
    if is_discrete(truth) and truth.numel() == 1:
        return f"{value.item()} instead of {truth.item()}"
    if is_discrete(truth):
        first = tuple((value != truth).nonzero()[0].tolist())
        return f"{int((value != truth).sum())} of {value.numel()} differ, first at {first}"
    if value.is_complex() or truth.is_complex():
        return ""
    differ = any(distance(other.value, value) > allowed for other in replicas)
    found = _among_replicas(replicas, truth, allowed) if differ else ""
    if truth.numel() == 1:
        scale = _scale(value, truth, allowed, inexact=False)
        numbers = f"{value.item():.7g} instead of {truth.item():.7g}"
        return ", ".join(filter(None, [found, scale, numbers]))
    if found not in ("", "replicas differ"):
        return found
    if start is not None:
        alone = _update(value - start, truth - start, allowed)
    else:
        alone = "all zeros" if not value.any() else _scale(value, truth, allowed)
    return ", ".join(filter(None, [found, alone or _order(value, truth, allowed)]))


def is_systematic(pattern: str, value: Tensor) -> bool:
    """Whether a pattern rules out a near-tie, which can also take an expert's only token."""
    return bool(pattern) and value.numel() >= 32 and not is_discrete(value) and bool(value.any())


def _among_replicas(replicas: Sequence[Replica], truth: Tensor, allowed: float) -> str:
    distinct: list[Tensor] = []
    for replica in replicas:
        if not any(torch.equal(exact(replica.value), seen) for seen in distinct):
            distinct.append(exact(replica.value))
    total = torch.stack(distinct).sum(0)
    if magnitude(truth) > 2 * allowed:
        if distance(total, truth) <= allowed:
            return "replicas differ and add up to the reference: a sum is missing"
        if distance(total / len(distinct), truth) <= allowed:
            return "replicas differ and average to the reference: an average is missing"
    return "replicas differ"


def _update(moved: Tensor, expected: Tensor, allowed: float) -> str:
    if not moved.any():
        return "never updated"
    scale = _scale(moved, expected, allowed)
    return scale and f"the update is {scale}"


def _scale(value: Tensor, truth: Tensor, allowed: float, *, inexact: bool = True) -> str:
    size = magnitude(truth)
    if size <= allowed or not truth.isfinite().all():
        return ""
    factor = float((value * truth).sum()) / size**2
    slack = allowed * abs(factor)
    if distance(value, factor * truth) > min(max(slack, allowed), distance(value, truth) / 2):
        return ""
    simple = Fraction(1, round(1 / factor)) if 0 < abs(factor) < 1 else Fraction(round(factor))
    if simple not in (0, 1) and abs(factor - simple) * size <= slack:
        return f"exactly {simple}x"
    return f"{factor:.4g}x" if inexact else ""


def _order(value: Tensor, truth: Tensor, allowed: float) -> str:
    # Sorting brings any two samples of one distribution close, so this must be much closer.
    gap = distance(value.flatten().sort().values, truth.flatten().sort().values)
    close = gap <= min(allowed, distance(value, truth) / 200)
    return "right values in the wrong order" if close else ""
