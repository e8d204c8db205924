"""How far from its true value a tensor may be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pytest_distparallel.parity.measures import blocks, distance, epsilon, is_discrete, magnitude

NOISE_FACTOR = 3
FLOOR_EPSILONS = 2
CANCELLED = 1e-11
"""What float64 leaves of terms that cancel, relative to the values around them."""
SAMPLE = 4093
"""Elements enough to see a tensor's range of sizes."""


@dataclass
class Part:
    """Some elements of a tensor, which have an allowance of their own."""

    expert: int | None
    below: float | None
    """With neither, it is the whole tensor."""
    elements: int
    signal: float
    """The size of what a bug would change: for a weight, the update."""
    size: float
    """What a rounding of the result is relative to."""
    noise: float = 0.0
    slack: float = 0.0
    """What near-ties that could not be followed may add."""


class Target:
    """A tensor's value in float64, and the errors seen in its own precision.

    A norm hides small parts behind large ones. So besides the whole, which is the first part,
    each expert of a stack is judged alone, and so are the values beside a few huge ones.
    """

    def __init__(
        self,
        truth: Tensor,
        own: Tensor,
        coarsest: torch.dtype,
        *,
        start: Tensor | None = None,
        is_parameter: bool = False,
    ) -> None:
        """`own` is the unsharded model's result; `start` is a weight's value before training."""
        self.truth, self.dtype, self.coarsest = truth, own.dtype, coarsest
        self.start, self._is_parameter = start, is_parameter
        self.parts = [self._part()]
        if own.shape == truth.shape and truth.is_floating_point():
            if is_parameter and is_stack(truth.shape):
                self.parts += map(self._part, range(len(truth)))
            self.parts += (self._part(below=cut) for cut in gaps_in_size(truth))
        for part, error in zip(self.parts, self.errors(own), strict=True):
            part.noise = error
        # Small values that are mostly rounding, as where terms cancel, mean nothing alone.
        self.parts = [p for p in self.parts if p.below is None or 4 * p.noise < p.signal]

    @property
    def whole(self) -> Part:
        return self.parts[0]

    def errors(self, value: Tensor) -> list[float]:
        if value.shape != self.truth.shape:
            return [math.inf] * len(self.parts)
        on_cpu = value.cpu()
        return [
            distance(_of(on_cpu, part.expert), _of(self.truth, part.expert), part.below)
            for part in self.parts
        ]

    def index(self, part: Part) -> Any:
        """What picks the part out of a whole tensor."""
        if part.below is not None:
            return self.truth.abs() < part.below
        return ... if part.expert is None else part.expert

    def allowed(self, given: torch.dtype = torch.float64) -> list[float]:
        """A result `given` in a coarser dtype gets its rounding, if the model computes in it."""
        coarser = 0 < epsilon(self.dtype) < epsilon(given) <= epsilon(self.coarsest)
        dtype = given if coarser else self.dtype
        return [allowed_error(p.noise, p.size, p.elements, dtype) + p.slack for p in self.parts]

    def sample(self, value: Tensor) -> None:
        """Count the error of another run in the model's own precision as noise."""
        for part, error in zip(self.parts, self.errors(value), strict=True):
            if math.isfinite(error):
                part.noise = max(part.noise, error)

    def allow_for(self, value: Tensor) -> None:
        """Widen the allowance to admit `value`, and others like it."""
        for part, error in zip(self.parts, self.errors(value), strict=True):
            if math.isfinite(error):
                # The errors of a few numbers vary far more from run to run than a norm of many.
                part.slack = max(part.slack, error * (1.25 if part.elements >= 64 else 3))

    def _part(self, expert: int | None = None, below: float | None = None) -> Part:
        truth = _of(self.truth, expert)
        if below is None:
            elements, size = truth.numel(), magnitude(truth)
        else:
            masked = ((block, block.abs() < below) for block in blocks(truth))
            found = ((int(kept.count_nonzero()), magnitude(x.where(kept, 0))) for x, kept in masked)
            counts, sizes = zip(*found, strict=True)
            elements, size = sum(counts), math.hypot(*sizes)
        signal = size
        if self.start is not None and elements and not is_discrete(truth):
            signal = distance(_of(self.start, expert), truth, below)
            if self._is_parameter:
                # A few roundings of every weight would hide a whole update, so allow one weight's.
                size = signal + (below or float(torch.linalg.vector_norm(truth, math.inf)))
        if expert is not None and signal <= CANCELLED * self.whole.signal:
            # An idle expert may hold a rounding of the others' values.
            signal, size = 0, max(size, self.whole.size / math.sqrt(len(self.truth)))
        return Part(expert, below, elements, signal, size)


def _of(tensor: Tensor, expert: int | None) -> Tensor:
    return tensor if expert is None else tensor[expert]


def allowed_error(noise: float, size: float, elements: int, dtype: torch.dtype) -> float:
    """A small multiple of the unsharded run's own error, and a few roundings of the result."""
    if not epsilon(dtype):
        return NOISE_FACTOR * noise
    # Below the smallest normal number the spacing stops shrinking, which float16 often meets.
    underflow = torch.finfo(dtype).tiny * math.sqrt(elements)
    return NOISE_FACTOR * noise + FLOOR_EPSILONS * epsilon(dtype) * (size + underflow)


def is_stack(shape: Sequence[int]) -> bool:
    """Whether a parameter is a matrix for each expert. Convolutions have narrower kernels."""
    return len(shape) == 3 and 1 < shape[0] <= 1024 and min(shape[1:]) >= 8


def gaps_in_size(truth: Tensor) -> list[float]:
    """Sizes that part huge values from the rest: far from any value, with many values below."""
    if truth.numel() < 2:
        return []
    flat = truth.flatten()
    # An odd stride, so as not to keep to one column. The extremes stand for what it steps over.
    seen = flat[:: len(flat) // SAMPLE | 1]
    if len(seen) < len(flat):
        seen = torch.cat([seen, torch.stack(torch.aminmax(flat))])
    counts = Counter(torch.frexp(seen[seen.isfinite() & (seen != 0)]).exponent.tolist())
    cuts, below = [], 0
    for lower, upper in pairwise(sorted(counts)):
        below += counts[lower]
        # One value in a few is 8 times smaller than the rest by chance; eight together are not.
        if (empty := upper - lower - 1) >= 3 and empty * below >= 24:
            cuts.append(2.0 ** (lower + 2))
    return cuts[::-1][:3]
