"""Comparing named tensors from the ranks with their targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion, Row, some
from pytest_distparallel.parity.judging.patterns import is_systematic, pattern_of
from pytest_distparallel.parity.judging.samples import Sample
from pytest_distparallel.parity.measures import difference, distance, epsilon, exact
from pytest_distparallel.parity.names import LOSS
from pytest_distparallel.parity.protocol import Terms
from pytest_distparallel.parity.sharded.layout import Piece, Replica, ShapesDiffer, assemble
from pytest_distparallel.parity.tolerance import Part, Target
from pytest_distparallel.parity.unsharded.baseline import Baseline
from pytest_distparallel.parity.weakness import Weakness, Why, inconclusive, weaknesses_of
from pytest_distparallel.wording import excerpts, list_numbers

MOST_KEPT = 1 << 24
"""Elements of wrong tensors that are kept to look for a cause."""


@dataclass(frozen=True)
class Expected:
    """What one check compares, in the order that it is reported, and how it words a failure."""

    targets: Mapping[str, Target]
    explain: Callable[[Sequence[Row], TensorJudge], str]
    baseline: Baseline | None = None
    """Where more samples of the noise come from."""
    required: Sequence[str] = ()
    """Names that some rank must hold."""
    zero: Mapping[str, str] = field(default_factory=dict)
    """Gradients that the reference does not have, each with the reason."""
    ignored: Collection[str] = ()
    inert: Collection[str] = ()
    """Names that are zero, or unchanged, whatever the weights. A weak check loses nothing there."""
    texts: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """Outputs that are no numbers, as each precision gave them. None cannot be read."""
    are_outputs: bool = False
    """Whether allow_weak= excuses the lack of a counterpart, as of a sharded cache."""


@dataclass(frozen=True)
class Suspect:
    """A part of a tensor that is wrong unless more samples of the noise excuse it."""

    label: str
    target: Target
    dtype: torch.dtype
    index: int
    error: float
    shares: Mapping[frozenset[int], float]
    """For each group of ranks, the error of a whole as wrong as their piece."""
    pattern: str
    is_systematic: bool

    @property
    def part(self) -> Part:
        return self.target.parts[self.index]

    @property
    def allowed(self) -> float:
        return self.target.allowed(self.dtype)[self.index]

    def row(self) -> Row:
        part, allowed = self.part, self.allowed
        groups = [ranks for ranks, error in self.shares.items() if error > allowed]
        size = max(part.signal, part.noise) or part.size or 1
        among = "" if part.below is None else f"among its values below {part.below:.1g}"
        return Row(
            self.label,
            frozenset().union(*(groups or self.shares)),
            ", ".join(filter(None, [self.pattern, among])),
            self.error / size if math.isfinite(self.error) else None,
            allowed / size,
            self.is_systematic,
        )


class TensorJudge:
    """Takes one tensor at a time and keeps little more than numbers, so that large models fit."""

    def __init__(self, expected: Expected, terms: Terms) -> None:
        self.expected, self.terms, self.restorers = expected, terms, terms.restorers
        self.compared: list[str] = []
        self.samples: list[Sample] = []
        self._seen: set[str] = set()
        self._suspects: dict[str, list[Suspect]] = {}
        self._misfits: dict[str, Row] = {}
        self._unsteady: list[str] = []
        self._kept = 0
        baseline = expected.baseline
        self._keeps_all = bool(baseline and baseline.may_have_ties)
        self._sources = {id(t): name for name, t in baseline.targets.items()} if baseline else {}

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        name, ranks = next(iter(held)).name, frozenset(piece.rank for piece in held)
        label = " = ".join(dict.fromkeys(piece.alias for piece in held))
        self._seen.add(name)
        if name in self.expected.ignored:
            return
        self.compared.append(name)
        try:
            if name in self.expected.texts or any(piece.text is not None for piece in held):
                self._compare_text(name, held)
            elif name in self.expected.zero:
                self._expect_zero(name, label, held)
            elif name in self.expected.targets:
                self._compare(name, label, list(assemble(held, self.restorers)))
            else:
                remedy = "" if self.expected.are_outputs else ": map it with names="
                self._misfits[name] = Row(label, ranks, f"not in the reference{remedy}")
        except ShapesDiffer as error:
            self._misfits[name] = Row(label, ranks, f"wrong shape: {error}", is_systematic=True)

    def rows(self) -> list[Row]:
        """The wrong tensors."""
        expected = self.expected

        def wrong(suspects: Sequence[Suspect]) -> list[Suspect]:
            return [suspect for suspect in suspects if suspect.error > suspect.allowed]

        if expected.baseline:
            every = [s for suspects in self._suspects.values() for s in suspects]
            expected.baseline.refine_while(lambda: any(s.error < math.inf for s in wrong(every)))
        rows = {name: row for name, row in self._unmatched().items() if not self._is_excused(name)}
        for name, suspects in self._suspects.items():
            if still := wrong(suspects):
                rows.setdefault(name, replace(_row(still), subject=name))
        # A name that the reference lacks usually explains the rest, so it goes first.
        order = {name: index for index, name in enumerate([*expected.targets, *expected.zero])}
        return [rows[name] for name in sorted(rows, key=lambda name: order.get(name, -1))]

    def conclusion(self) -> Conclusion:
        if rows := self.rows():
            return Conclusion(self.expected.explain(rows, self), compared=True)
        if not self.compared:
            raise CannotCompare("no rank passed anything to compare")
        unmatched = self._unmatched()
        if unmatched.keys() >= set(self.compared):
            skipped = some([f"{row.name} ({row.pattern})" for row in unmatched.values()])
            raise CannotCompare(f"nothing could be compared: {skipped}")
        return inconclusive(self.terms.allow_weak.refused(self.weaknesses()))

    def weaknesses(self) -> list[Weakness]:
        expected, compared = self.expected, set(self.compared) - self._misfits.keys()
        targets = {name: t for name, t in expected.targets.items() if name in compared}
        found = [*self.terms.unreadable, *(Weakness(n, Why.UNSTEADY) for n in self._unsteady)]
        named = {weakness.name for weakness in found}
        unread = [n for n, texts in expected.texts.items() if None in texts and n not in named]
        found += [Weakness(name, Why.UNREADABLE) for name in unread]
        if expected.zero and not targets.keys() - {LOSS}:
            found += [Weakness(name, Why.INPUTS) for name in expected.targets if name != LOSS]
        telling = {n: t for n, t in targets.items() if n not in expected.inert and t.truth.numel()}
        # What is empty or zero on purpose loses nothing, unless it is all there is.
        if not (telling or compared & expected.texts.keys()):
            found += [Weakness(n, Why.EMPTY) for n, t in targets.items() if not t.truth.numel()]
        return found + [w for n, t in (telling or targets).items() for w in weaknesses_of(n, t)]

    @property
    def unjudged(self) -> set[str]:
        """What was taken, but had no counterpart or could not be put together."""
        return self._misfits.keys() | (set(self.compared) - self._suspects.keys())

    def _is_excused(self, name: str) -> bool:
        return self.expected.are_outputs and self.terms.allow_weak.covers(name)

    def _unmatched(self) -> dict[str, Row]:
        absent = (name for name in self.expected.required if name not in self._seen)
        return self._misfits | {name: Row(name, frozenset(), "no rank holds it") for name in absent}

    def _compare_text(self, name: str, held: Collection[Piece]) -> None:
        texts = self.expected.texts.get(name, ())
        wrong = [piece for piece in held if piece.text not in texts]
        if len(set(texts)) > 1 and wrong:
            self._unsteady.append(name)
        elif wrong:
            ours = wrong[0].text or "a tensor"
            theirs = texts[0] if texts else "a tensor" if name in self.expected.targets else None
            pattern = _contrast(ours, theirs) if theirs else "not in the reference"
            self._misfits[name] = Row(name, frozenset(piece.rank for piece in wrong), pattern)

    def _expect_zero(self, name: str, label: str, held: Mapping[Piece, Tensor]) -> None:
        if moved := frozenset(piece.rank for piece, tensor in held.items() if tensor.any()):
            reason = f"has a gradient, but is {self.expected.zero[name]} in the reference"
            self._misfits[name] = Row(label, moved, reason)
            if self._keeps_all:  # an expert that a near-tie gave its only token
                value = next(assemble(held, self.restorers)).value
                self.samples.append(Sample(name, value.shape, ..., value, 0))

    def _compare(self, name: str, label: str, replicas: list[Replica]) -> None:
        target = self.expected.targets[name]
        truth = target.truth
        if truth.numel() == 1 and all(replica.value.ndim == 0 for replica in replicas):
            replicas = [replace(r, value=r.value.reshape(truth.shape)) for r in replicas]
        if misshapen := [replica for replica in replicas if replica.value.shape != truth.shape]:
            self._misfits[name] = _wrong_shape(label, misshapen, truth)
            return
        dtype = max((piece.dtype for r in replicas for piece in r.pieces), key=epsilon)
        allowed = target.allowed(dtype)
        if not math.isfinite(allowed[0]):
            raise CannotCompare(f"{name} overflows or changes shape in the unsharded model itself")
        suspects = self._suspects.setdefault(name, [])
        suspect = partial(Suspect, label, target, dtype)
        by_part = zip(*(target.errors(replica.value) for replica in replicas), strict=True)
        for index, (part, errors) in enumerate(zip(target.parts, by_part, strict=True)):
            worst = replicas[errors.index(max(errors))]
            is_suspect = max(errors) > allowed[index]
            where = target.index(part) if is_suspect or self._keeps_all else None
            if is_suspect:
                shares = _shares(replicas, errors, truth, where)
                pattern = _pattern(worst, replicas, target, where, allowed[index])
                sure = is_systematic(pattern, worst.value[where])
                suspects.append(suspect(index, max(errors), shares, pattern, sure))
            if self._keeps_all or (is_suspect and self._kept < MOST_KEPT):
                self._kept += part.elements
                source, value = self._sources.get(id(target), name), worst.value[where]
                self.samples.append(Sample(source, truth.shape, where, value, allowed[index]))
            if index == 0 and target.start is not None and len(replicas) > 1:
                # Each within the bound of float64, they may still be twice the bound apart.
                farthest = exact(worst.value)
                if (gap := max(distance(r.value, farthest) for r in replicas)) > allowed[0]:
                    shares = {replica.ranks: gap for replica in replicas}
                    suspects.append(suspect(0, gap, shares, "replicas differ", True))


def _row(wrong: Sequence[Suspect]) -> Row:
    """Of the whole tensor, unless only some of its experts are wrong."""
    experts = {s.part.expert: s for s in wrong if s.part.expert is not None}
    busy = [part for part in wrong[0].target.parts if part.expert is not None and part.signal]
    if not experts or (wrong[0].index == 0 and len(experts) >= len(busy)):
        telling = (s for s in wrong if s.pattern and s.part.expert is None)
        return next(telling, wrong[0]).row()
    rows = [suspect.row() for suspect in experts.values()]
    return replace(
        rows[0],
        name=f"{rows[0].name}[{list_numbers(experts, as_index=True)}]",
        ranks=frozenset().union(*(row.ranks for row in rows)),
        is_systematic=all(row.is_systematic for row in rows),
    )


def _pattern(
    worst: Replica, replicas: Sequence[Replica], target: Target, where: Any, allowed: float
) -> str:
    def cut(replica: Replica) -> Replica:
        return replace(replica, value=replica.value[where])

    start = None if target.start is None else exact(target.start)[where]
    return pattern_of(cut(worst), list(map(cut, replicas)), target.truth[where], allowed, start)


def _shares(
    replicas: Sequence[Replica], errors: Sequence[float], truth: Tensor, where: Any
) -> dict[frozenset[int], float]:
    shares: dict[frozenset[int], float] = {}

    def blame(ranks: Collection[int], error: float) -> None:
        shares[frozenset(ranks)] = max(error, shares.get(frozenset(ranks), 0))

    for replica, error in zip(replicas, errors, strict=True):
        if absent := [piece.rank for piece in replica.pieces if piece.absent]:
            blame(absent, error)
        elif (owner := replica.owners) is None:
            blame(replica.ranks, error)
        else:
            gaps = difference(replica.value[where], truth[where]).abs()
            for rank in replica.ranks:
                if (own := gaps[owner[where] == rank].nan_to_num(math.inf, math.inf)).numel():
                    blame([rank], float(own.norm()) * math.sqrt(gaps.numel() / own.numel()))
    return shares


def _contrast(ours: str, theirs: str) -> str:
    cut = excerpts({0: ours, 1: theirs})
    return f"{cut[0]} instead of {cut[1]}"


def _wrong_shape(label: str, replicas: Sequence[Replica], truth: Tensor) -> Row:
    first = replicas[0]
    pattern = f"wrong shape: {tuple(first.value.shape)} instead of {tuple(truth.shape)}"
    if first.pieces[0].axes:
        pattern += f", joined from shards of {first.pieces[0].shape}"
    elif first.value.numel() < truth.numel():
        pattern += "; if it is a shard, declare it in shards="
    return Row(label, frozenset().union(*(replica.ranks for replica in replicas)), pattern)
