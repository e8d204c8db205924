"""How a check ends, and how that is put into words."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_distparallel.outcomes import WrongResult
from pytest_distparallel.wording import list_numbers, name_ranks

MOST_ROWS = 8


class CannotCompare(ValueError):
    """The check was misused, or is inconclusive. The model may still be right."""


class WeakCheckWarning(UserWarning):
    """The category of parity's warnings."""


class NearTieWarning(WeakCheckWarning):
    """The check passed, given that the sharded run broke some near-ties the other way."""


@dataclass(frozen=True)
class Conclusion:
    """What the judging rank tells the others. With no message, the check passed."""

    message: str | None = None
    kind: type[Exception] = WrongResult
    compared: bool = False
    """Whether the check got as far as comparing tensors."""
    inconclusive: bool = False
    """Whether it found no mismatch, but could have missed one."""
    near_ties: str | None = None
    """The warning of a check that followed some."""

    @classmethod
    def of(cls, error: Exception, doing: str) -> Conclusion:
        if isinstance(error, (CannotCompare, WrongResult)):
            return cls(str(error), type(error))
        return cls(f"{doing} raised {describe_error(error)}", CannotCompare)

    @property
    def is_wrong(self) -> bool:
        return self.message is not None and self.kind is WrongResult

    def with_note(self, note: str | None) -> Conclusion:
        return replace(self, message=f"{self.message}\n{note}") if note else self

    def deliver(self) -> None:
        __tracebackhide__ = True
        if self.message is not None:
            raise self.kind(self.message)
        if self.near_ties:
            warnings.warn(self.near_ties, NearTieWarning, stacklevel=3)


@dataclass(frozen=True)
class Row:
    """One wrong tensor. Errors are relative to its size, and None where there is no distance."""

    name: str
    ranks: frozenset[int]
    pattern: str
    error: float | None = None
    allowed: float | None = None
    is_systematic: bool = False
    """The error has a form, such as one factor, that no flip of a near-tie gives it."""
    subject: str = ""
    """What allow_weak= calls it, where `name` says more than that."""

    @property
    def where(self) -> str:
        """The ranks and the pattern, to follow the name in a sentence."""
        ranks = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        return ranks + (f" ({self.pattern})" if self.pattern else "")


def table(rows: Sequence[Row]) -> str:
    cells = [("tensor", "error", "allowed", "ranks", "pattern")]
    cells += [
        (
            row.name,
            _number(row.error),
            _number(row.allowed),
            list_numbers(row.ranks) or "-",
            row.pattern,
        )
        for row in rows[:MOST_ROWS]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    if len(rows) > MOST_ROWS:
        lines.append(f"... and {len(rows) - MOST_ROWS} more")
    return "\n".join(f"  {line}" for line in lines)


def some(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def describe_error(error: Exception) -> str:
    """The exception and its innermost frames, as text that can reach the other ranks."""
    frames = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
    return f"{type(error).__name__}: {error}\n{frames}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"
