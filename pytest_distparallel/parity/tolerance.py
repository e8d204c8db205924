"""How far from its true value a tensor may be.

The true value is that of a float64 run, and the noise is the unsharded run's distance from it. A
tensor is allowed a small multiple of the noise, and a few roundings.

Noise is measured in the Frobenius norm. For weights, the norm in the allowance is that of the
update plus the largest weight. Where a tensor's sizes have a wide gap, as beside a mask of -1e9,
the values below it must meet a bound of their own as well. The exception is a few values, under a
quarter of the tensor, in which the unsharded run itself is off by thousands of roundings. They are
what is left of terms that cancel, as where a softmax peaks, and a fused kernel leaves something
quite different.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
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
MASK_EXPONENT = 13
"""Zeros among values that are all above 2 to this power are the open places of a mask."""
CANCELLING_EPSILONS = 2**12
"""An error of this many roundings shows that values are the remainder of much larger terms."""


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
    mask: Tensor | None = None
    """Which elements, where that is not all of them."""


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
        experts: int = 0,
        telling: Tensor | None = None,
    ) -> None:
        """`own` is the unsharded model's result; `start` is a weight's value before training.

        `telling` marks the elements of a weight whose gradient does not cancel. Adam makes whole
        steps of the rounding in the others, such as the keys' third of a fused bias.
        """
        self.truth, self.dtype, self.coarsest = truth, own.dtype, coarsest
        self.start, self._is_parameter, self._experts = start, is_parameter, experts
        self.parts = [self._part()]
        if own.shape == truth.shape and truth.is_floating_point() and truth.numel():
            self.parts += [] if telling is None else [self._part(mask=telling)]
            self.parts += map(self._part, range(experts))
            self.parts += (self._part(below=cut) for cut in gaps_in_size(truth))
        for part, error in zip(self.parts, self.errors(own), strict=True):
            part.noise = error
        self.parts = [p for p in self.parts if p.below is None or not self._is_rounding(p)]

    @property
    def whole(self) -> Part:
        return self.parts[0]

    @property
    def main(self) -> int:
        """The index of the part that says how tightly the tensor is checked."""
        return int(any(part.mask is not None for part in self.parts))

    def errors(self, value: Tensor) -> list[float]:
        if value.shape != self.truth.shape:
            return [math.inf] * len(self.parts)
        on_cpu = value.cpu()
        return [
            distance(on_cpu[rows], self.truth[rows], part.below)
            for part in self.parts
            for rows in [self._rows(part.expert, part.mask)]
        ]

    def index(self, part: Part) -> Any:
        """What picks the part out of a whole tensor."""
        if part.below is not None:
            return self.truth.abs() < part.below
        return self._rows(part.expert, part.mask)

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

    def _is_rounding(self, part: Part) -> bool:
        """Whether small values mean nothing alone, since another formula would give others."""
        is_tail = 4 * part.elements < self.whole.elements
        rounding = max(epsilon(self.dtype), epsilon(self.coarsest)) * part.size
        has_cancelled = part.noise > CANCELLING_EPSILONS * rounding
        return 4 * part.noise > part.signal or (is_tail and has_cancelled)

    def _rows(self, expert: int | None, mask: Tensor | None) -> Any:
        if expert is None:
            return ... if mask is None else mask
        rows = len(self.truth) // self._experts
        return slice(expert * rows, (expert + 1) * rows)

    def _part(
        self, expert: int | None = None, below: float | None = None, mask: Tensor | None = None
    ) -> Part:
        truth = self.truth[self._rows(expert, mask)]
        if below is None:
            elements, size = truth.numel(), magnitude(truth)
        else:
            masked = ((block, block.abs() < below) for block in blocks(truth))
            found = ((int(kept.count_nonzero()), magnitude(x.where(kept, 0))) for x, kept in masked)
            counts, sizes = zip(*found, strict=True)
            elements, size = sum(counts), math.hypot(*sizes)
        signal = size
        if self.start is not None and elements and not is_discrete(truth):
            signal = distance(self.start[self._rows(expert, mask)], truth, below)
            if self._is_parameter:
                # A few roundings of every weight would hide a whole update, so allow one weight's.
                size = signal + (below or float(torch.linalg.vector_norm(truth, math.inf)))
        if expert is not None and signal <= CANCELLED * self.whole.signal:
            # An idle expert may hold a rounding of the others' values.
            signal, size = 0, max(size, self.whole.size / math.sqrt(self._experts))
        if below is not None and not size:  # a mask's zeros are added to values near 1
            size = math.sqrt(elements)
        return Part(expert, below, elements, signal, size, mask=mask)


def allowed_error(noise: float, size: float, elements: int, dtype: torch.dtype) -> float:
    """A small multiple of the unsharded run's own error, and a few roundings of the result."""
    if not epsilon(dtype):
        return NOISE_FACTOR * noise
    # Below the smallest normal number the spacing stops shrinking, which float16 often meets.
    underflow = torch.finfo(dtype).tiny * math.sqrt(elements)
    return NOISE_FACTOR * noise + FLOOR_EPSILONS * epsilon(dtype) * (size + underflow)


def experts_in(name: str, shape: Sequence[int], options: Collection[int]) -> int:
    """How many experts a parameter stacks, or 0, given how many `options` each choice has."""
    is_named = bool(re.search(r"(?<!shared_)experts(?!\.\d)", name))
    if len(shape) == 3 and (is_named or shape[0] in options or min(shape[1:]) >= 8):
        count = shape[0]  # and not a convolution, whose kernel is narrow
    elif len(shape) == 2 and is_named:
        count = max((count for count in options if shape[0] % count == 0), default=0)
    else:
        return 0
    return count if 1 < count <= 1024 else 0


def gaps_in_size(truth: Tensor) -> list[float]:
    """Sizes that part huge values from the rest, lying in gaps too wide for chance."""
    fields = (block.view(torch.int64).bitwise_right_shift(52) & 2047 for block in blocks(truth))
    histogram = torch.stack([field.bincount(minlength=2048) for field in fields]).sum(0)
    zeros, *by_field, _ = histogram.tolist()
    counts = {field - 1022: count for field, count in enumerate(by_field) if count}
    cuts, below = [1.0] if zeros and min(counts, default=0) >= MASK_EXPONENT else [], 0
    for lower, upper in pairwise(counts):
        below += counts[lower]
        # Each empty octave halves the odds of each value below it, and so does each value above.
        if (empty := upper - lower - 1) >= 3 and empty * below + counts[upper] >= 26:
            cuts.append(2.0 ** (lower + 2))
    return cuts[::-1][:3]
