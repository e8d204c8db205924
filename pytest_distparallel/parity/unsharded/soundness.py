"""Refusing a reference whose own errors are more than rounding: random ones, or a kernel's.

When the noise is suspiciously large, the float64 run is repeated with every result rounded to the
model's precision, or to TF32's for float32 on an accelerator. Noise far beyond what that predicts
fails the check. A long softmax is expected to lose more: over GPT-2's vocabulary, torch's own loses
3e-5.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import torch
from torch import nn

from pytest_distparallel.outcomes import WrongResult
from pytest_distparallel.parity.conclusion import CannotCompare, Row, some, table
from pytest_distparallel.parity.measures import CPU, distance, epsilon, magnitude
from pytest_distparallel.parity.tolerance import Target
from pytest_distparallel.parity.unsharded import programs
from pytest_distparallel.parity.unsharded.choices import Choices
from pytest_distparallel.parity.unsharded.modes import Rounding
from pytest_distparallel.parity.unsharded.runs import Outcome, Unsharded

KERNEL_FACTOR = 8
# What a sound float32 kernel may lose: long sums on CPU, and TF32 on accelerators.
CPU_COARSENESS, ACCELERATOR_COARSENESS = 2**-17, 2**-10
LOST_PER_TERM = 2**-28
"""A softmax sums in 16 lanes, and in one of them a large term swallows every later small one."""
RATE_OF_DRAWING = re.compile(r"^p$|drop|jitter|noise")


def refuse_if_random(first: Outcome, second: Outcome) -> None:
    """Given two float64 runs that drew different numbers, which may have gone unused."""
    ours, theirs = first.results, second.results
    if ours.keys() == theirs.keys() and all(
        distance(ours[name], theirs[name]) <= 1e-9 * magnitude(theirs[name]) for name in ours
    ):
        return
    layers = [place for place, m in first.drawers.items() if "Dropout" in type(m).__name__]
    others = [place + _rates(m) for place, m in first.drawers.items() if place not in layers]
    causes = [f"{kind}in {some(at)}" for kind, at in (("dropout ", layers), ("", others)) if at]
    raise CannotCompare(
        f"the model draws random numbers ({'; '.join(causes)}), so no two runs of it agree: "
        "set dropout and its like to 0, or call model.eval()"
    )


def _rates(module: nn.Module | None) -> str:
    """The settings of a module, or else of its config, that seem to make it draw."""
    for owner in (module, getattr(module, "config", None)):
        rates = [
            f"{name}={value}"
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, float) and value > 0 and RATE_OF_DRAWING.search(name)
        ]
        if rates:
            return f" with {' and '.join(rates)}"
    return ""


def check_kernels(
    model: Unsharded,
    targets: Mapping[str, Target],
    choices: Choices,
    dtype: torch.dtype,
    longest_softmax: int,
) -> None:
    """A broken kernel would otherwise pass its own error off as rounding."""
    wholes = {name: target.whole for name, target in targets.items() if epsilon(target.dtype)}
    suspicious = [name for name, whole in wholes.items() if math.isinf(whole.noise)]
    if undefined := [
        name.lstrip(programs.RETURNED) for name in suspicious if targets[name].truth.isnan().any()
    ]:
        raise CannotCompare(
            f"the unsharded model gives NaN even in float64 ({some(undefined)}): "
            "fix the model or the batch first"
        )
    least = CPU_COARSENESS if model.device == CPU else ACCELERATOR_COARSENESS
    coarseness = max(epsilon(dtype), least, LOST_PER_TERM * 2 ** longest_softmax.bit_length())
    slack = {name: KERNEL_FACTOR * coarseness * whole.size for name, whole in wholes.items()}
    # A gradient that cancels to zero is all rounding, so a trace of the largest is no sign.
    trace = max(slack.values(), default=0) / 100
    if not (suspects := [n for n, whole in wholes.items() if whole.noise > slack[n] + trace]):
        return
    # Some sound models magnify rounding enormously. Rounding float64 shows by how much.
    rounded = model.in_float64(programs.step, choices, _rounding_to(dtype, coarseness)).results
    rows = []
    for name in suspects:
        truth, noise, size = targets[name].truth, wholes[name].noise, wholes[name].size or 1
        predicted = distance(rounded.get(name, torch.zeros_like(truth)), truth)
        if math.isinf(noise) and math.isinf(predicted):
            raise CannotCompare(
                f"{name} overflows {dtype} in the unsharded model too: "
                "scale the loss or the inputs down"
            )
        if noise > (bound := slack[name] + trace + KERNEL_FACTOR * predicted):
            label = name.lstrip(programs.RETURNED)
            rows.append(Row(label, frozenset(), "", noise / size, bound / size))
    if rows:
        suspect = "a kernel" if model.truth is None else "a kernel or the model given as truth="
        raise WrongResult(
            f"the unsharded model is itself wrong on {model.device} in {dtype}, "
            f"first at {rows[0].name}: it is further from float64 than rounding explains. "
            f"Suspect {suspect}, not the sharding.\n\n{table(rows)}"
        )


def _rounding_to(dtype: torch.dtype, coarseness: float) -> Rounding:
    """Rounds float64 values as `dtype` would, or to a relative step of `coarseness` if larger."""
    if epsilon(dtype) >= coarseness:
        return lambda tensor: tensor.copy_(tensor.to(dtype))
    last_bit = int(coarseness / epsilon(torch.float64))
    return lambda tensor: tensor.view(torch.int64).add_(last_bit // 2).bitwise_and_(-last_bit)
