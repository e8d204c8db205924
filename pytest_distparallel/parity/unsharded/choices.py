"""Discrete choices, such as a router's top-k: recording them, holding them and flipping them.

Rounding can tip a choice, and the results then jump. Counted as noise, that jump would excuse
real errors, so every run of the reference makes the choices of the first.

Two scores are a near-tie if their gap is within about 7 times the error that the two runs show in
such scores.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pytest_distparallel.compat.private_models import is_in_backward
from pytest_distparallel.parity.measures import CPU

aten = torch.ops.aten
SELECTIONS: dict[Any, tuple[int, int | None]] = {
    aten.topk.default: (2, -1),
    aten.kthvalue.default: (2, -1),
    aten.sort.default: (1, -1),
    aten.sort.stable: (1, -1),
    aten.argmax.default: (1, None),
    aten.argmin.default: (1, None),
    aten.max.dim: (1, None),
    aten.min.dim: (1, None),
    aten.median.dim: (1, None),
}
"""Operators that return indices, with the position and the default of their `dim`."""
COMPARISONS = {
    getattr(getattr(aten, name), overload)
    for name in ("gt", "ge", "lt", "le", "eq", "ne")
    for overload in ("Tensor", "Scalar")
}
MOST_PICKED, MOST_COMPARED = 256, 1 << 20
"""Larger calls have so many near-ties that their flips are noise like any other."""
MARGIN_DEVIATIONS = 7
"""Two scores that each err by one deviation are never seen to close a gap of this many."""

Key = tuple[str, tuple[int, ...], int]
"""An operator, the shape of its input, and how many such calls came before."""


@dataclass(frozen=True)
class Choice:
    """One call, as rows of scores and the options picked in each. A comparison has two options."""

    site: str
    scores: Tensor
    picked: Tensor
    margin: Tensor | None = None
    """For each row, the gap that rounding can close. None until a second precision shows it."""

    @property
    def is_rounded(self) -> bool:
        return self.margin is not None and bool(self.margin.any())


Choices = Mapping[Key, Choice]


class Chooser:
    """Records the choices of a run, after bending them to those `held`.

    A held choice stands where the run's own scores leave it a near-tie, so that neither a broken
    kernel's nor an outdated one is copied. When `forced`, it always stands.
    """

    def __init__(self, held: Choices, locate: Callable[[], str], *, forced: bool) -> None:
        self.made: dict[Key, Choice] = {}
        self._held, self._locate, self._forced = held, locate, forced
        self._calls: Counter[tuple[str, tuple[int, ...]]] = Counter()

    def see(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Rewrites `result` in place."""
        if func in SELECTIONS and _is_plain(args[0]) and args[0].ndim:
            position, default = SELECTIONS[func]
            dim = args[position] if len(args) > position else kwargs.get("dim", default)
            self._select(func, args[0], dim, result)
        elif func in COMPARISONS and args[0].is_floating_point() and _is_plain(result):
            self._compare(func, args, result)

    def _select(self, func: Any, scores: Tensor, dim: int | None, result: Any) -> None:
        def along(tensor: Tensor) -> Tensor:
            if dim is None:
                return tensor.reshape(-1)
            return (tensor if tensor.ndim == scores.ndim else tensor.unsqueeze(dim)).movedim(
                dim, -1
            )

        values, indices = (None, result) if isinstance(result, Tensor) else result
        options, chosen = along(scores), along(indices)
        if not chosen.numel() or (chosen.shape[-1] > MOST_PICKED and scores.is_floating_point()):
            return
        own = chosen.reshape(-1, chosen.shape[-1]).to(CPU, copy=True)
        picked = self._decide(func, scores, _copy(options).reshape(len(own), -1), own)
        if not torch.equal(picked, own):
            chosen.copy_(picked.reshape(chosen.shape))
            if values is not None:
                along(values).copy_(options.gather(-1, chosen))

    def _compare(self, func: Any, args: Any, result: Tensor) -> None:
        if result.numel() > MOST_COMPARED or any(
            torch.is_tensor(a) and a.is_complex() for a in args
        ):
            return
        sides = [_copy(side).expand(result.shape).reshape(-1) for side in args]
        own = result.reshape(-1, 1).to(CPU, torch.int64)
        picked = self._decide(func, result, torch.stack(sides, 1), own, args[0].dtype)
        if not torch.equal(picked, own):
            result.copy_(picked.reshape(result.shape))

    def _decide(
        self, func: Any, like: Tensor, scores: Tensor, own: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        kind = (func.overloadpacket.__name__, tuple(like.shape))
        if is_in_backward():  # a recomputation must repeat its forward pass
            repeated = (c for key, c in reversed(self.made.items()) if key[:2] == kind)
            return next((c.picked for c in repeated if torch.equal(c.scores, scores)), own)
        key = (*kind, self._calls[kind])
        self._calls[kind] += 1
        held, picked, margin = self._held.get(key), own, None
        if held and held.picked.shape == own.shape and held.scores.shape == scores.shape:
            is_rounded = (dtype or like.dtype).is_floating_point
            if (margin := held.margin) is None:
                margin = _margin(held, scores, own) if is_rounded else scores.new_zeros(len(own))
            stands = _gap(scores, held.picked, own) <= margin
            picked = held.picked.where(stands[:, None] | (self._forced and is_rounded), own)
        site = held.site if held else f"{kind[0]} in {self._locate()}"
        self.made[key] = Choice(site, scores, picked, margin)
        return picked


@dataclass(frozen=True)
class Tie:
    """Two options in one row that rounding could put in either order."""

    key: Key
    row: int
    options: tuple[int, int]
    places: tuple[int, int]
    """Where each stands among those picked, or -1."""
    width: float
    """The gap between them, as a share of the margin."""


def near_ties(choices: Choices) -> list[Tie]:
    """In the order of the calls."""
    return [tie for key, choice in choices.items() for tie in _ties_in(key, choice)]


def flipped(choices: Choices, ties: Iterable[Tie]) -> Choices:
    picks: dict[Key, Tensor] = {}
    for tie in ties:
        if tie.key not in picks:
            picks[tie.key] = choices[tie.key].picked.clone()
        row, (first, second) = picks[tie.key].numpy()[tie.row], tie.options
        row[(row == first) | (row == second)] ^= first ^ second
    return {**choices, **{key: replace(choices[key], picked=p) for key, p in picks.items()}}


def _ties_in(key: Key, choice: Choice) -> Iterable[Tie]:
    if choice.margin is None or not choice.is_rounded:
        return
    scores, options = choice.scores.sort(-1)
    order = torch.arange(choice.picked.shape[1], device=CPU).expand_as(choice.picked)
    places = torch.full_like(options, -1).scatter_(1, choice.picked, order).gather(1, options)
    for step in (1, 2):  # the second finds three-way ties
        widths = (scores[:, step:] - scores[:, :-step]) / choice.margin[:, None]
        near = (widths <= 1) & (torch.maximum(places[:, step:], places[:, :-step]) >= 0)
        near &= (widths > 0) | _may_break_if_equal(key, scores[:, step:], near & (widths > 0))
        rows, lower = near.nonzero(as_tuple=True)
        pairs = rows[:, None], torch.stack([lower, lower + step], 1)
        columns = rows, options[pairs], places[pairs], widths[near]
        for row, pair, place, width in zip(*(c.tolist() for c in columns), strict=True):
            yield Tie(key, row, tuple(pair), tuple(sorted(place)), width)


def _may_break_if_equal(key: Key, scores: Tensor, near: Tensor) -> Tensor:
    """Equal scores are mostly equal by construction, as masked ones are."""
    name, shape, _ = key
    if not any(name == func.overloadpacket.__name__ for func in COMPARISONS):
        return scores != 0
    if not shape or not near.numel():
        return near
    # In `scores >= the k-th`, the k-th itself drops out when the next one overtakes it.
    beside = near.reshape(shape).any(-1, keepdim=True).expand(shape)
    return beside.reshape(near.shape) & (scores != 0)


def _margin(held: Choice, scores: Tensor, own: Tensor) -> Tensor:
    """From the errors of the scores that matter: those that either precision picked."""
    errors = (held.scores - scores).abs().nan_to_num(0, 0)
    if scores.shape[1] > 2:
        errors = errors.gather(1, torch.cat([held.picked, own], 1))
    if not (typical := errors[errors > 0]).numel():
        return scores.new_zeros(len(scores))
    # The rounding of a huge mask says nothing about the other scores.
    typical = typical[typical <= 100 * typical.median()]
    deviation = float(typical.norm()) / math.sqrt(len(typical))
    return MARGIN_DEVIATIONS * deviation + 2 * errors.amax(1)


def _gap(scores: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """For each row, by how much the scores of two sets of picks differ."""
    ours, theirs = scores.gather(1, first), scores.gather(1, second)
    return (ours - theirs).abs().masked_fill(ours == theirs, 0).amax(1)


def _copy(scores: Tensor | float) -> Tensor:
    if isinstance(scores, Tensor):
        return scores.detach().to(CPU).to(torch.float64, copy=True)
    return torch.tensor(scores, dtype=torch.float64, device=CPU)


def _is_plain(tensor: Tensor) -> bool:
    has_values = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return has_values and tensor.numel() > 0
