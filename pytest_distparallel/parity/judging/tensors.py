"""Comparing the ranks' tensors with a baseline, on rank 0."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare, Row
from pytest_distparallel.parity.judging.patterns import pattern_of
from pytest_distparallel.parity.sharded.layout import (
    Piece,
    Replica,
    Restorers,
    ShapesDiffer,
    assemble,
    owners,
)
from pytest_distparallel.parity.tolerance import difference, distance, is_discrete, magnitude
from pytest_distparallel.parity.unsharded.precision import epsilon, exact
from pytest_distparallel.parity.unsharded.runs import Baseline


@dataclass(frozen=True)
class Expected:
    """What one check compares. Tensors are listed in the order they are reported."""

    baseline: Baseline
    sources: Mapping[str, str]
    """From the name of a tensor to its name in the baseline."""
    required: Sequence[str] = ()
    """Names that some rank must hold."""
    zero: Mapping[str, str] = field(default_factory=dict)
    """Gradients that the reference does not have, each with the reason."""
    start: Mapping[str, Tensor] = field(default_factory=dict)
    """For weights, their values before training."""
    ignored: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Suspect:
    """A tensor that is wrong unless more samples of the noise excuse it."""

    name: str
    label: str
    dtype: torch.dtype
    error: float
    shares: Mapping[frozenset[int], float]
    """For each group of ranks, the error of a whole tensor as wrong as their part."""
    pattern: str

    def row(self, allowed: float, size: float) -> Row:
        groups = [ranks for ranks, error in self.shares.items() if error > allowed]
        ranks = frozenset().union(*(groups or self.shares))
        error = self.error / size if math.isfinite(self.error) else None
        return Row(self.label, ranks, self.pattern, error, allowed / size)


class Judge:
    """Takes one tensor at a time and keeps only numbers, so that large models fit."""

    def __init__(self, expected: Expected, restorers: Restorers) -> None:
        self.expected, self.restorers = expected, restorers
        self.compared: list[str] = []
        self._seen: set[str] = set()
        self._suspects: list[Suspect] = []
        self._misfits: dict[str, Row] = {}

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        name, ranks = next(iter(held)).name, frozenset(piece.rank for piece in held)
        label = " = ".join(dict.fromkeys(piece.alias for piece in held))
        self._seen.add(name)
        if name in self.expected.ignored:
            return
        self.compared.append(name)
        if name in self.expected.zero:
            if moved := frozenset(piece.rank for piece, t in held.items() if t.any()):
                reason = f"has a gradient, but is {self.expected.zero[name]} in the reference"
                self._misfits[name] = Row(label, moved, reason)
        elif name not in self.expected.sources:
            self._misfits[name] = Row(label, ranks, "not in the reference: map it with names=")
        else:
            try:
                self._compare(name, label, list(assemble(held, self.restorers)))
            except ShapesDiffer as error:
                self._misfits[name] = Row(label, ranks, f"wrong shape: {error}")

    def rows(self) -> list[Row]:
        """The wrong tensors. Noise is sampled further only while that might clear one."""
        expected, baseline = self.expected, self.expected.baseline

        def allowed(suspect: Suspect) -> float:
            return baseline.allowed(expected.sources[suspect.name], suspect.dtype)

        def wrong() -> list[Suspect]:
            return [suspect for suspect in self._suspects if suspect.error > allowed(suspect)]

        while any(math.isfinite(suspect.error) for suspect in wrong()) and baseline.refine():
            pass
        rows = dict(self._misfits)
        for suspect in wrong():
            rows.setdefault(suspect.name, suspect.row(allowed(suspect), self._size(suspect.name)))
        for name in expected.required:
            if name not in self._seen:
                rows[name] = Row(name, frozenset(), "no rank holds it")
        # A name that the reference lacks usually explains the rest, so it goes first.
        order = {name: index for index, name in enumerate([*expected.sources, *expected.zero])}
        return [rows[name] for name in sorted(rows, key=lambda name: order.get(name, -1))]

    def looseness(self) -> float:
        """The allowed error over the size, for the median tensor compared."""
        sources, baseline = self.expected.sources, self.expected.baseline
        names = [name for name in self.compared if name in sources and self._signal(name)]
        ratios = sorted(baseline.allowed(sources[name]) / self._signal(name) for name in names)
        return ratios[(len(ratios) - 1) // 2] if ratios else 0.0

    def _compare(self, name: str, label: str, replicas: list[Replica]) -> None:
        baseline, source = self.expected.baseline, self.expected.sources[name]
        truth = baseline.truth[source]
        if truth.numel() == 1 and all(replica.value.ndim == 0 for replica in replicas):
            truth = truth.reshape(())
        if misshapen := [replica for replica in replicas if replica.value.shape != truth.shape]:
            self._misfits[name] = _wrong_shape(label, misshapen, truth)
            return
        dtype = max((piece.dtype for r in replicas for piece in r.pieces), key=epsilon)
        allowed = baseline.allowed(source, dtype)
        if not math.isfinite(allowed):
            raise CannotCompare(f"{name} overflows or changes shape in the unsharded model itself")
        errors = [distance(replica.value, truth) for replica in replicas]
        worst = replicas[errors.index(max(errors))]
        start = self.expected.start.get(name)
        suspect = partial(Suspect, name, label, dtype)
        if max(errors) > allowed:
            shares: dict[frozenset[int], float] = {}
            for replica, error in zip(replicas, errors, strict=True):
                for ranks, share in _shares(replica, truth, error).items():
                    shares[ranks] = max(share, shares.get(ranks, 0))
            origin = None if start is None else exact(start)
            pattern = pattern_of(worst, replicas, truth, allowed, origin)
            self._suspects.append(suspect(max(errors), shares, pattern))
        if start is not None and len(replicas) > 1:
            # Each within the bound of float64, they may still be twice the bound apart.
            farthest = exact(worst.value)
            if (gap := max(distance(replica.value, farthest) for replica in replicas)) > allowed:
                everyone = {replica.ranks: gap for replica in replicas}
                self._suspects.append(suspect(gap, everyone, "replicas differ"))

    def _signal(self, name: str) -> float:
        """The size of what a bug would change: for weights, the update."""
        truth = self.expected.baseline.truth[self.expected.sources[name]]
        start = self.expected.start.get(name)
        return magnitude(truth if start is None or is_discrete(truth) else truth - exact(start))

    def _size(self, name: str) -> float:
        return (
            max(self._signal(name), self.expected.baseline.noise[self.expected.sources[name]]) or 1
        )


def _shares(replica: Replica, truth: Tensor, error: float) -> dict[frozenset[int], float]:
    if absent := frozenset(piece.rank for piece in replica.pieces if piece.absent):
        return {absent: error}
    if len(replica.pieces) == 1 or (owner := owners(replica)) is None:
        return {replica.ranks: error}
    gaps = difference(replica.value, truth).abs().nan_to_num(math.inf, math.inf)
    parts = {rank: gaps[owner == rank] for rank in replica.ranks}
    return {
        frozenset({rank}): float(part.norm()) * math.sqrt(truth.numel() / part.numel())
        for rank, part in parts.items()
        if part.numel()
    }


def _wrong_shape(label: str, replicas: Sequence[Replica], truth: Tensor) -> Row:
    first = replicas[0]
    pattern = f"wrong shape: {tuple(first.value.shape)} instead of {tuple(truth.shape)}"
    if first.pieces[0].axes:
        pattern += f", joined from shards of {first.pieces[0].shape}"
    elif first.value.numel() < truth.numel():
        pattern += "; if it is a shard, declare it in shards="
    return Row(label, frozenset().union(*(replica.ranks for replica in replicas)), pattern)
