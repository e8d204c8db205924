"""How far from float64 a tensor may be."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pytest_distparallel.parity.unsharded.precision import epsilon, exact

NOISE_FACTOR = 3
FLOOR_EPSILONS = 2


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def difference(actual: Tensor, truth: Tensor) -> Tensor:
    """Per element, with equal infinities as zero. Integers differ by 0 or 1."""
    actual = exact(actual)
    if is_discrete(truth):
        return (actual != truth).double()
    return (actual - truth).masked_fill_(actual == truth, 0)


def distance(actual: Tensor, truth: Tensor) -> float:
    """The Frobenius norm of the difference; infinite for NaN or for another shape."""
    if actual.shape != truth.shape:
        return math.inf
    if not is_discrete(truth):
        error = float(torch.linalg.vector_norm(exact(actual) - truth))
        if math.isfinite(error):
            return error
    error = float(torch.linalg.vector_norm(difference(actual, truth)))
    return math.inf if math.isnan(error) else error


def magnitude(truth: Tensor) -> float:
    if is_discrete(truth):
        return math.sqrt(truth.numel())
    size = float(torch.linalg.vector_norm(truth))
    return size if math.isfinite(size) else float(truth[truth.abs() < 1e150].norm())


def allowed_error(noise: float, size: float, elements: int, dtype: torch.dtype) -> float:
    """A small multiple of the unsharded run's own error, and a few roundings of the result."""
    if not epsilon(dtype):
        return NOISE_FACTOR * noise
    # Below the smallest normal number the spacing stops shrinking, which float16 often meets.
    underflow = torch.finfo(dtype).tiny * math.sqrt(elements)
    return NOISE_FACTOR * noise + FLOOR_EPSILONS * epsilon(dtype) * (size + underflow)
