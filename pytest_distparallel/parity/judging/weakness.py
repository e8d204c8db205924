"""Naming the tensors for which a check that passed proves little."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from pytest_distparallel.parity.conclusion import some, spans
from pytest_distparallel.parity.measures import epsilon, is_discrete
from pytest_distparallel.parity.tolerance import Target

MOST_NAMED = 12


def promised(dtype: torch.dtype) -> float:
    """An error of this share of a tensor is caught, or else the check warns."""
    return 0.01 if epsilon(dtype) <= epsilon(torch.float32) else 0.25


def weakness_of(targets: Mapping[str, Target]) -> str:
    """Empty if the check is tight for every tensor."""
    loose: dict[str, float] = {}
    zero = []
    for name, target in targets.items():
        parts = zip(target.parts, target.allowed(), strict=True)
        shares = {p.expert: a / p.signal for p, a in parts if p.below is None and p.signal}
        shares = {where: s for where, s in shares.items() if s >= promised(target.coarsest)}
        if None in shares:
            loose[name] = shares[None]
        elif shares:
            loose[f"{name}[{spans(e for e in shares if e is not None)}]"] = max(shares.values())
        elif not target.whole.signal and target.truth.numel() and not is_discrete(target.truth):
            zero.append(name)
    lines = []
    if loose:
        loosest = sorted(loose, key=loose.__getitem__, reverse=True)
        named = some([f"{name} ({loose[name]:.0%})" for name in loosest], MOST_NAMED)
        lines.append(
            f"rounding is so large that these errors would pass: {named}. "
            "Use float32, a smaller model or, for weights, a larger learning rate."
        )
    if zero:
        are_weights = targets[zero[0]].start is not None
        lines.append(
            f"{len(zero)} of {len(targets)} tensors {'is' if len(zero) == 1 else 'are'} "
            f"{'never updated' if are_weights else 'all zeros'} in the reference, so a wrong "
            f"factor or a missing sum would pass: {some(zero, MOST_NAMED)}. Give random values to "
            "weights that start at zero, such as LoRA's B, and some tokens to each expert."
        )
    return "\n".join(lines)
