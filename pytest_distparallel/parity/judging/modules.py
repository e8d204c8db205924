"""Finding the first module whose output diverges.

A module's output on one rank is some slice of the reference's: a microbatch, a run of positions,
a share of the features. Nothing says which, so each output is matched with the slice nearest to
it, and together the slices must cover the whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion, Row, table
from pytest_distparallel.parity.judging.patterns import pattern_of
from pytest_distparallel.parity.names import Part, join, parameters_of, walk
from pytest_distparallel.parity.sharded.layout import (
    Piece,
    Replica,
    Restorers,
    ShapesDiffer,
    assemble,
)
from pytest_distparallel.parity.tolerance import distance, magnitude
from pytest_distparallel.parity.unsharded.precision import exact
from pytest_distparallel.parity.unsharded.programs import OUTPUT, recording
from pytest_distparallel.parity.unsharded.runs import Baseline

Region = tuple[slice | Tensor, ...]

GROSS = 0.4
"""Partial sums and other layouts are at least this far from the reference."""
DILUTION = 20
"""How much a module's relative error may shrink on its way to an enclosing module's output."""


def record_outputs(
    parts: Sequence[Part], forward: Callable[[], object]
) -> list[tuple[str, str, Tensor]]:
    """Runs `forward` and returns (module name, path, tensor) for each output on this rank."""
    modules = {name: m for part in parts for name, m in _counterparts(part).items()}
    outputs: list[tuple[str, str, Tensor]] = []
    with recording(modules, lambda *output: outputs.append(output)):
        forward()
    return outputs


def _counterparts(part: Part) -> dict[str, nn.Module]:
    """Modules that the reference has too. A stage is only part of the module it is named as."""
    found = {}
    for path, module in walk(part.module):
        try:
            name = part.rename(path)
        except Exception:  # a function written with parameters in mind
            continue
        if name not in part.inventory.modules:
            continue
        ours = {part.rename(join(path, inner)) for inner, _ in parameters_of(module)}
        first_name, shapes = part.inventory.first_name, part.inventory.shapes
        theirs = {n for n in first_name if first_name[n] in shapes and _encloses(name, n)}
        if not ours < theirs:
            found[name] = module
    return found


@dataclass(frozen=True)
class Match:
    ranks: frozenset[int]
    region: Region
    error: float
    """Scaled up to the whole tensor."""


class ModuleJudge:
    def __init__(self, baseline: Baseline, restorers: Restorers) -> None:
        self.baseline, self.restorers = baseline, restorers
        self._matches: dict[str, list[Match]] = {}
        self._patterns: dict[str, str] = {}

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        name, replicas = next(iter(held)).name, []
        with suppress(ShapesDiffer):
            replicas = list(assemble(held, self.restorers))
        for key, truth in self.baseline.truth.items():
            if key.rpartition(":")[0] != name:
                continue
            allowed = self.baseline.allowed(key)
            fitting = [replica for replica in replicas if _fits(replica.value, truth)]
            if fitting and math.isfinite(allowed):
                self._matches[key] = [_nearest(replica, truth, allowed) for replica in fitting]
                self._patterns[key] = _pattern(fitting, self._matches[key], truth, allowed)

    def conclusion(self) -> Conclusion:
        if not self._matches:
            raise CannotCompare(
                "no module of the reference gave a comparable output: check that forward "
                "calls the model, and map renumbered modules with names="
            )
        while (rows := self._rows()) and self.baseline.refine():
            pass
        if not rows:
            return Conclusion()
        return Conclusion(
            f"the first module whose output diverges is {rows[0].name}{rows[0].where}\n\n"
            f"{table(rows)}\n\n"
            "Modules are listed as they finish. If the first has submodules that are not listed, "
            "the fault is in its own code or hooks."
        )

    def _rows(self) -> list[Row]:
        rows = {key: self._row(key) for key in self.baseline.truth if key in self._matches}
        diverged = {_module(key) for key, row in rows.items() if row}
        sound = [key for key in rows if _module(key) not in diverged]

        def is_excused(key: str, row: Row) -> bool:
            """Inside a module that is right, a partial sum or another layout is no fault."""
            outer = [other for other in sound if _encloses(_module(other), _module(key))]
            # But a slight error may just have drowned in the outer module's rounding.
            visible = (min(GROSS, DILUTION * self._tolerance(other)) for other in outer)
            return any(row.error is None or row.error > least for least in visible)

        return [row for key, row in rows.items() if row and not is_excused(key, row)]

    def _tolerance(self, key: str) -> float:
        return self.baseline.allowed(key) / (magnitude(self.baseline.truth[key]) or 1)

    def _row(self, key: str) -> Row | None:
        """Not every call has to match: pipelines first run their stages on dummy inputs."""
        truth, allowed = self.baseline.truth[key], self.baseline.allowed(key)
        matches = self._matches[key]
        covered = torch.zeros(truth.shape, dtype=torch.bool, device="cpu")
        right: set[int] = set()
        for match in matches:
            if match.error <= allowed:
                covered[match.region] = True
                right |= match.ranks
        everyone = frozenset().union(*(match.ranks for match in matches))
        if right == everyone and covered.all():
            return None
        module, path, _ = key.rsplit(":", 2)
        label = (module or "the model itself") + ("" if path == OUTPUT else f" ({path})")
        size = magnitude(truth) or 1
        wrong = [match for match in matches if match.error > allowed]
        if not wrong:
            share = f"the ranks produce only {float(covered.double().mean()):.0%} of it"
            return Row(label, everyone, share)
        ranks = everyone - right or frozenset().union(*(match.ranks for match in wrong))
        error = min(match.error for match in wrong) / size
        return Row(label, ranks, self._patterns[key], error, allowed / size)


def _module(key: str) -> str:
    return key.rsplit(":", 2)[0]


def _encloses(outer: str, inner: str) -> bool:
    return not outer or inner.startswith(f"{outer}.")


def _fits(value: Tensor, truth: Tensor) -> bool:
    return value.ndim == truth.ndim and all(
        0 < ours <= theirs for ours, theirs in zip(value.shape, truth.shape, strict=True)
    )


def _nearest(replica: Replica, truth: Tensor, allowed: float) -> Match:
    value = exact(replica.value)

    def best(regions: Iterator[Region]) -> Match:
        matches = []
        for region in regions:
            part = truth[region]
            unpadded = value[tuple(map(slice, part.shape))]
            error = distance(unpadded, part) * math.sqrt(truth.numel() / part.numel())
            matches.append(Match(replica.ranks, region, error))
        return min(matches, key=lambda match: match.error)

    match = best(_blocks(value.shape, truth.shape))
    if match.error <= allowed or value.shape == truth.shape:
        return match
    scattered = best(_scattered(value, truth))
    return scattered if scattered.error <= allowed else match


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


def _pattern(
    replicas: Sequence[Replica], matches: Sequence[Match], truth: Tensor, allowed: float
) -> str:
    wrong = [index for index, match in enumerate(matches) if match.error > allowed]
    if not wrong:
        return ""
    replica, region = replicas[wrong[-1]], matches[wrong[-1]].region
    if replica.value.shape == truth.shape:
        peers = [other for other in replicas if other.value.shape == truth.shape]
        return pattern_of(replica, peers, truth, allowed)
    part = truth[region]
    return (
        pattern_of(replica, [replica], part, allowed) if part.shape == replica.value.shape else ""
    )
