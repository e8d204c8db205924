"""What each rank contributes, and what a reduction of the contributions must give.

Any rank can work out any other's values, so no check relies on the backend under test.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

PREMUL_FACTOR = 0.75

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": operator.add,
    "AVG": operator.add,
    "PREMUL_SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}


@dataclass(frozen=True)
class Expected:
    """A value on the CPU, and how far each element may be from it."""

    value: torch.Tensor
    slack: torch.Tensor | None = None

    def mismatch(self, actual: torch.Tensor) -> str | None:
        """How `actual` differs, or None if it is right."""
        got, want = _widen(actual).flatten(), _widen(self.value).flatten()
        right = got == want if self.slack is None else (got - want).abs() <= self.slack.flatten()
        if right.all():
            return None
        wrong = (~right).nonzero().flatten()
        first = int(wrong[0])
        return (
            f"{len(wrong)} of {len(want)} elements differ; "
            f"element {first} is {got[first].item()}, not {want[first].item()}"
        )


def contribution(
    count: int, dtype: torch.dtype, op: str | None, rank: int, size: int, slot: int
) -> torch.Tensor:
    """Values that differ by rank, slot and position, and use every bit that `op` leaves room for.

    A detour through a narrower type therefore shows, as does any element out of place.
    """
    generator = torch.Generator().manual_seed(slot * 1009 + rank)
    if dtype == torch.bool:
        # Rare, common and certain truth, so that OR and AND both vary at any number of ranks.
        odds = torch.tensor([1, 0.5 / size, 1 - 0.5 / size, 0.5])[torch.arange(count) % 4]
        return torch.rand(count, generator=generator) < odds
    if not dtype.is_floating_point and not dtype.is_complex:
        return _integers(count, dtype, op, rank, size, generator)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(count, dtype=wide, generator=generator)
    if op == "PRODUCT":
        # Near 1, so that no partial product leaves float16's range.
        values = values.sgn() * torch.exp2(values.real / size**0.5)
    return values.to(dtype)


def reduction(parts: Sequence[torch.Tensor], op: str) -> Expected:
    """The exact result. A sum or product of floats may be off by one rounding for each rank."""
    dtype = parts[0].dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        # Adding bools is OR in torch, as it must be in a backend.
        return Expected(functools.reduce(_COMBINE[op], parts))
    wide = [_widen(part) for part in parts]
    scale = {"AVG": 1 / len(parts), "PREMUL_SUM": PREMUL_FACTOR}.get(op, 1)
    exact = functools.reduce(_COMBINE[op], wide) * scale
    if op in ("MIN", "MAX"):
        return Expected(exact)
    magnitude = functools.reduce(_COMBINE[op], [part.abs() for part in wide]) * scale
    info = torch.finfo(dtype)
    # Each rounding costs half an eps. The other half covers scaling, and this sum's own error.
    return Expected(exact, len(parts) * info.eps * (magnitude + info.smallest_normal))


def _integers(
    count: int, dtype: torch.dtype, op: str | None, rank: int, size: int, generator: torch.Generator
) -> torch.Tensor:
    info = torch.iinfo(dtype)
    # No reduction may overflow, since backends need not agree on what that gives.
    room = {"SUM": size, "PRODUCT": 3}.get(op or "", 1)
    low, high = -(-info.min // room), max(info.max // room, 1)
    values = torch.randint(low, high, (count,), generator=generator)
    if op == "PRODUCT":
        # At each position one rank gives a large factor, the next gives 3, and the rest a sign.
        turn = (rank - torch.arange(count)) % size
        values = torch.where(turn == 0, values, torch.where(turn == 1, 3, values.sign() | 1))
    return values.to(dtype)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if tensor.is_floating_point():
        return tensor.to(torch.float64)
    # A backend that adds bools as bytes leaves a 2, which torch reads as true.
    return tensor.view(torch.uint8) != 0 if tensor.dtype == torch.bool else tensor
