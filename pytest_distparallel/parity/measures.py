"""Sizes of tensors and distances between them, in float64 on CPU."""

from __future__ import annotations

import math

import torch
from torch import Tensor

CPU = torch.device("cpu")
BLOCK = 1 << 16
"""Elements measured at a time. A float64 copy of a whole tensor costs more than the arithmetic."""
HUGE = 1e150
"""Larger values are masks, and their squares can overflow."""


def widened(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def exact(tensor: Tensor) -> Tensor:
    # Moved first, since the device may have no float64.
    return tensor.to(CPU).to(widened(tensor.dtype))


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def difference(actual: Tensor, truth: Tensor) -> Tensor:
    """Per element, with equal infinities as zero. Integers differ by 0 or 1."""
    actual = exact(actual)
    if is_discrete(truth):
        return (actual != truth).double()
    return (actual - truth).masked_fill_(actual == truth, 0)


def distance(actual: Tensor, truth: Tensor, below: float | None = None) -> float:
    """The Frobenius norm of the difference; infinite for NaN or for another shape.

    With `below`, only where the truth is smaller than that.
    """
    if actual.shape != truth.shape:
        return math.inf
    if truth.numel() > BLOCK:
        pairs = zip(blocks(actual.to(CPU)), blocks(truth), strict=True)
        return math.hypot(*(distance(ours, theirs, below) for ours, theirs in pairs))
    if below is not None:
        actual = exact(actual).where(truth.abs() < below, truth)
    if not is_discrete(truth):
        error = float(torch.linalg.vector_norm(exact(actual) - truth))
        if math.isfinite(error):
            return error
    error = float(torch.linalg.vector_norm(difference(actual, truth)))
    return math.inf if math.isnan(error) else error


def blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(BLOCK)


def magnitude(truth: Tensor) -> float:
    """The norm of the elements that have one: infinite masks are left out."""
    if is_discrete(truth):
        return math.sqrt(truth.numel())
    size = float(torch.linalg.vector_norm(truth))
    return size if math.isfinite(size) else float(truth[truth.abs() < HUGE].norm())
