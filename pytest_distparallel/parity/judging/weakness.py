"""Deciding for which tensors a match proves too little."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from pytest_distparallel.parity.measures import epsilon, is_discrete
from pytest_distparallel.parity.tolerance import Target
from pytest_distparallel.parity.weakness import Weakness, Why


def promised(dtype: torch.dtype) -> float:
    """An error of this share of a tensor is caught, or else the check is inconclusive."""
    return 0.01 if epsilon(dtype) <= epsilon(torch.float32) else 0.25


def shows(target: Target, change: float) -> bool:
    """Whether the promised share of this change in a tensor would be caught."""
    return change * promised(target.coarsest) > target.allowed()[target.main]


def weaknesses_of(name: str, target: Target) -> Iterator[Weakness]:
    if not target.truth.numel():
        return
    if is_discrete(target.truth):
        if target.whole.noise:
            yield Weakness(name, Why.UNSTEADY)
        return
    parts = list(zip(target.parts, target.allowed(), strict=True))[target.main :]
    shares = {p.expert: allowed / p.signal for p, allowed in parts if p.below is None and p.signal}
    loose = {expert: s for expert, s in shares.items() if s >= promised(target.coarsest)}
    for expert in [None] if None in loose else loose:
        yield Weakness(name, Why.LOOSE, f"{loose[expert]:.0%}", expert)
    if not target.whole.signal:
        yield Weakness(name, Why.ZERO if target.start is None else Why.UNTRAINED)
