"""Finding which slice of the reference's tensor a rank's tensor is.

It may be a microbatch, a run of positions or a share of the features. Nothing says which, so the
nearest slice is taken.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from pytest_distparallel.parity.measures import distance, exact
from pytest_distparallel.parity.tolerance import Target

Region = tuple[slice | Tensor, ...]


@dataclass(frozen=True)
class Match:
    """`value` stands for `truth.reshape(shape)[region]`."""

    shape: torch.Size
    region: Region
    value: Tensor
    errors: list[float]
    """For each part of the target, scaled up to the whole tensor."""


def nearest(value: Tensor, target: Target) -> Match | None:
    """None if no slice has its shape."""
    if (alike := _alike(value, target.truth)) is None:
        return None
    ours, truth = exact(alike[0]), alike[1]

    def best(regions: Iterator[Region]) -> tuple[float, Region, Tensor]:
        found = []
        for region in regions:
            part = truth[region]
            unpadded = ours[tuple(map(slice, part.shape))]
            error = distance(unpadded, part) * math.sqrt(truth.numel() / part.numel())
            found.append((error, region, unpadded))
        return min(found, key=lambda item: item[0], default=(math.inf, (), ours))

    allowed = min(target.allowed())
    error, region, unpadded = best(_blocks(ours.shape, truth.shape))
    if error > allowed and ours.shape != truth.shape:
        # Picking the nearest rows flatters a wrong tensor, but not by this much.
        scattered = best(_scattered(ours, truth))
        if scattered[0] <= max(allowed, error / 2):
            error, region, unpadded = scattered
    errors = [error]
    if len(target.parts) > 1:
        filled, scale = truth.clone(), math.sqrt(truth.numel() / unpadded.numel())
        filled[region] = unpadded
        errors += [scale * e for e in target.errors(filled.reshape(target.truth.shape))[1:]]
    return Match(truth.shape, region, unpadded, errors)


def _alike(value: Tensor, truth: Tensor) -> tuple[Tensor, Tensor] | None:
    """The two with as many dimensions. Tokens may be flattened in one, and heads too."""
    if value.ndim != truth.ndim:
        if value.numel() == truth.numel():
            return value.reshape(truth.shape), truth
        if min(value.ndim, truth.ndim) < 2:
            return None
        value, truth = value.flatten(0, -2), truth.flatten(0, -2)
    fits = all(ours <= theirs for ours, theirs in zip(value.shape, truth.shape, strict=True))
    return (value, truth) if fits else None


def _blocks(part: Sequence[int], whole: Sequence[int]) -> Iterator[Region]:
    """Where even or uneven chunking could have put a block. A padded one overhangs the end."""
    choices = []
    for length, total in zip(part, whole, strict=True):
        starts = {*range(0, total, length), *range(total - length, -1, -length)}
        choices.append([slice(start, start + length) for start in sorted(starts)])
    return product(*choices)


def _scattered(value: Tensor, truth: Tensor) -> Iterator[Region]:
    """Blocks with one dimension picked index by index, as fused and interleaved shards need."""
    for dim in range(value.ndim):
        if value.shape[dim] == truth.shape[dim]:
            continue
        shape = [*value.shape[:dim], truth.shape[dim], *value.shape[dim + 1 :]]
        ours = value.movedim(dim, 0).reshape(value.shape[dim], -1)
        for block in _blocks(shape, truth.shape):
            theirs = truth[block].movedim(dim, 0).reshape(truth.shape[dim], -1)
            if theirs.shape[1] == ours.shape[1]:
                yield (*block[:dim], torch.cdist(ours, theirs).argmin(1), *block[dim + 1 :])
