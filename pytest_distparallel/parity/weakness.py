"""Why a check that found no mismatch may prove little, what to do about it, and `allow_weak=`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import torch

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion, some
from pytest_distparallel.parity.measures import epsilon, is_discrete
from pytest_distparallel.parity.names import Inventory
from pytest_distparallel.parity.tolerance import Target

MOST_NAMED = 12


class Why(Enum):
    """The finding, then the remedy."""

    LOOSE = (
        "Rounding is so large that these errors would pass",
        "Use float32, a smaller model or, for weights, SGD with a larger learning rate.",
    )
    ZERO = (
        "These are all zeros in the reference, so a wrong factor or a missing sum would pass",
        "Give random initial values to weights that start at zero, such as LoRA's B, and use a "
        "batch that reaches each layer and expert.",
    )
    UNTRAINED = (
        "No gradient moves these in the reference, so a wrong factor or a missing sum would pass",
        "Give random initial values to weights that start at zero, such as LoRA's B, take more "
        "steps, or freeze what is not meant to train.",
    )
    EMPTY = ("These have no elements", "Use a batch that gives results.")
    INPUTS = ("No parameter has a gradient, and these inputs were not passed", "Pass batch=.")
    UNSCALED = (
        "The optimizer cancels the scale of these gradients, so a wrong factor would pass",
        "Use SGD, or check before the last step's gradients are cleared. The state of a live "
        "optimizer of the model's own parameters can serve too, but none was found that does.",
    )
    CLIPPED = (
        "Clipping cancels the scale of these gradients, so a wrong factor on them all would pass",
        "Pass grad_norms=, for which a step= must return (loss, norm); or train without clipping.",
    )
    TIED = (
        "These differ by no more than near-ties could explain, but those could not be followed",
        "Use float32 or fewer tokens, or put the routes in the batch.",
    )
    UNSTEADY = (
        "These change with the unsharded model's own rounding, so wrong values would pass",
        "Return the numbers that they are made from.",
    )
    UNREADABLE = ("These cannot be compared", "Return tensors, arrays, numbers or text.")
    UNFIT = (
        "These modules' outputs were not compared, as they fit no slice of the reference's",
        "Declare in shards= a function that rearranges them.",
    )
    STAGE = (
        "These modules give other outputs on some ranks, as a pipeline's stages would",
        "Give each stage its input as an argument, which shows that it is one.",
    )
    NOT_RUN = (
        "No rank ran these modules",
        "Pass every stage, have forward run them all, and map renumbered ones with names=.",
    )


@dataclass(frozen=True)
class Weakness:
    name: str
    why: Why
    detail: str = ""
    expert: int | None = None

    @property
    def label(self) -> str:
        return self.name if self.expert is None else f"{self.name}[{self.expert}]"


@dataclass(frozen=True)
class AllowWeak:
    patterns: tuple[str, ...]
    inventory: Inventory

    def covers(self, name: str) -> bool:
        # Not fnmatch, to which an expert's [3] would be a set of letters.
        forms = [".*".join(map(re.escape, pattern.split("*"))) for pattern in self.patterns]
        return any(re.fullmatch(f, each) for f in forms for each in self.inventory.aliases(name))

    def refused(self, weaknesses: Iterable[Weakness]) -> list[Weakness]:
        distinct = dict.fromkeys(weaknesses)
        return [w for w in distinct if not (self.covers(w.name) or self.covers(w.label))]


def patterns_of(allow_weak: object) -> tuple[str, ...]:
    patterns = [allow_weak] if isinstance(allow_weak, str) else allow_weak or ()
    if isinstance(patterns, list | tuple | set) and all(isinstance(p, str) for p in patterns):
        return tuple(patterns)
    raise CannotCompare(f'allow_weak={allow_weak!r} must be a list of names, as in ["*.lora_A.*"]')


def inconclusive(weaknesses: Sequence[Weakness]) -> Conclusion:
    """A failure, unless there are none."""
    if not weaknesses:
        return Conclusion()
    labels = list(dict.fromkeys(weakness.label for weakness in weaknesses))
    lines = [f"the check is inconclusive for {some(labels)}: a fault there could pass", ""]
    for why in dict.fromkeys(weakness.why for weakness in weaknesses):
        named = [w.label + (w.detail and f" ({w.detail})") for w in weaknesses if w.why is why]
        finding, remedy = why.value
        lines += [f"{finding}: {some(named, MOST_NAMED)}.", remedy, ""]
    if len(labels) <= MOST_NAMED:
        lines.append(f"To accept this, pass allow_weak={json.dumps(labels, ensure_ascii=False)}.")
    else:
        lines.append("To accept this, name them in allow_weak=[...], with * for any text.")
    return Conclusion("\n".join(lines), CannotCompare, inconclusive=True)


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
