"""Finding the first module whose output diverges.

Each output on a rank is matched with a slice of the reference's, and together the slices must
cover the whole.

An object that is returned beside tensors is taken for a cache. A pipeline stage is examined through
its submodules alone.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion, Row, some, table
from pytest_distparallel.parity.judging.patterns import is_systematic, pattern_of
from pytest_distparallel.parity.judging.samples import Sample
from pytest_distparallel.parity.measures import distance, exact
from pytest_distparallel.parity.names import INPUT, OUTPUT, encloses
from pytest_distparallel.parity.protocol import Terms
from pytest_distparallel.parity.sharded.layout import Piece, Replica, ShapesDiffer, assemble
from pytest_distparallel.parity.tolerance import Target
from pytest_distparallel.parity.unsharded.baseline import Baseline
from pytest_distparallel.parity.weakness import Weakness, Why, inconclusive, weaknesses_of
from pytest_distparallel.wording import name_ranks

GROSS = 0.4
"""Partial sums and other layouts are at least this far from the reference."""
DILUTION = 20
"""How much a module's relative error may shrink on its way to an enclosing module's output."""


@dataclass(frozen=True)
class Output:
    """One tensor that one call of a module returned in the reference, and the ranks' matches."""

    module: str
    path: str
    target: Target
    matches: Sequence[tuple[Replica, Match]]

    def is_right(self, match: Match) -> bool:
        return all(map(float.__le__, match.errors, self.target.allowed()))

    def coverage(self) -> float:
        covered = torch.zeros(self.target.truth.shape, dtype=torch.bool, device="cpu")
        for _, match in self.matches:
            if self.is_right(match):
                covered.view(match.shape)[match.region] = True
        return float(covered.double().mean())

    def row(self) -> Row | None:
        """Not every call has to match: pipelines first run their stages on dummy inputs."""
        everyone = frozenset().union(*(replica.ranks for replica, _ in self.matches))
        wrong = [(replica, match) for replica, match in self.matches if not self.is_right(match)]
        right = frozenset().union(*(r.ranks for r, match in self.matches if self.is_right(match)))
        if (coverage := self.coverage()) == 1 and right == everyone:
            return None
        label = _label(self.module, self.path)
        if not wrong:
            return Row(label, everyone, f"the ranks produce only {coverage:.0%} of it")
        ranks = everyone - right or frozenset().union(*(replica.ranks for replica, _ in wrong))
        allowed, closest = self.target.allowed(), min((match.errors for _, match in wrong))
        index = next(i for i, error in enumerate(closest) if not error <= allowed[i])
        size = self.target.parts[index].size or 1
        pattern = self._pattern(*wrong[-1]) if index == 0 else "beside its huge values"
        sure = index == 0 and is_systematic(pattern, wrong[-1][1].value)
        errors = closest[index] / size, allowed[index] / size
        return Row(label, ranks, pattern, *errors, sure, self.module or OUTPUT)

    def _pattern(self, replica: Replica, match: Match) -> str:
        truth = self.target.truth.reshape(match.shape)[match.region]
        ours = replace(replica, value=match.value)
        peers = [replace(r, value=m.value) for r, m in self.matches if m.value.shape == match.shape]
        is_whole = match.value.shape == match.shape
        return pattern_of(ours, peers if is_whole else [ours], truth, self.target.allowed()[0])


@dataclass(frozen=True)
class Findings:
    stages: set[str]
    rows: list[Row]
    doubtful: list[tuple[Output, Row]]
    """Outputs that are wrong unless they are a stage's."""


class ModuleJudge:
    def __init__(self, baseline: Baseline, terms: Terms) -> None:
        self.baseline, self.terms, self.restorers = baseline, terms, terms.restorers
        self.samples: list[Sample] = []
        self._calls: dict[str, list[str]] = defaultdict(list)
        for key in baseline.targets:
            self._calls[key.rpartition(":")[0]].append(key)
        self._outputs: dict[str, Output] = {}
        self._inputs: dict[str, list[list[Replica]]] = defaultdict(list)
        self._unfit: dict[tuple[str, str], str] = {}
        self._unknown: set[str] = set()
        self._found_after: dict[int, Findings] = {}

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        name = next(iter(held)).name
        module, _, path = name.rpartition(":")
        try:
            replicas = [r for r in assemble(held, self.restorers) if r.value.numel()]
        except ShapesDiffer as error:
            self._unfit[module, path] = str(error)
            return
        if path.startswith(INPUT):
            self._inputs[module].append(replicas)
        elif name in self._calls:
            self._match(module, path, replicas)
        elif replicas:
            self._unknown.add(module)

    def rows(self) -> list[Row]:
        self.baseline.refine_while(lambda: self._findings().rows)
        return self._findings().rows

    def conclusion(self) -> Conclusion:
        rows, unfit = self.rows(), self._unfitted()
        skipped = [f"{_label(*place)} ({why})" for place, why in unfit.items()]
        note = f"Not compared, as they fit no slice of the reference's: {some(skipped)}."
        if rows:
            return Conclusion(
                f"the first module whose output diverges is {rows[0].name}{rows[0].where}\n\n"
                f"{table(rows)}\n\n"
                "Modules are listed as they finish. If the first has submodules that are not "
                "listed, the fault is in its own code or hooks, or in the code just before it.",
                compared=True,
            ).with_note(note if skipped else None)
        if not self._sound():
            raise CannotCompare(
                "no module of the reference gave a comparable output: check that forward "
                "calls the model, and map renumbered modules with names="
                + (f". {note}" if skipped else "")
            )
        return inconclusive(self.terms.allow_weak.refused(self.weaknesses()))

    def weaknesses(self) -> list[Weakness]:
        """Modules go by their names, and the model itself by "output", as in `shards=`."""
        unfit = self._unfitted().items()
        found = [Weakness(module or OUTPUT, Why.UNFIT, why) for (module, _), why in unfit]
        for output, row in self._findings().doubtful:
            found.append(Weakness(output.module or OUTPUT, Why.STAGE, name_ranks(row.ranks)))
        found += (Weakness(module, Why.NOT_RUN) for module in self._never_run())
        for output in self._sound():
            # An auxiliary loss that is switched off is zero on purpose.
            weaknesses = weaknesses_of(output.module or OUTPUT, output.target)
            found += (
                w for w in weaknesses if w.why is not Why.ZERO or output.target.truth.ndim > 0
            )
        return found

    def _never_run(self) -> list[str]:
        """The outermost modules of which no rank gave an output, of their own or around them."""
        seen = {output.module for output in self._sound()} | {m for m, _ in self._unfitted()}
        ran = dict.fromkeys(name.rpartition(":")[0] for name in self._calls if f":{OUTPUT}" in name)
        missed = [
            module
            for module in ran
            if not any(module == m or encloses(m, module) or encloses(module, m) for m in seen)
        ]
        return [module for module in missed if not any(encloses(m, module) for m in missed)]

    def _sound(self) -> list[Output]:
        stages = self._findings().stages
        return [output for output in self._outputs.values() if output.module not in stages]

    def _unfitted(self) -> dict[tuple[str, str], str]:
        """By module and path, why an output was not compared."""
        found = self._findings()
        unfit = {place: why for place, why in self._unfit.items() if place[0] not in found.stages}
        compared = {output.module for output in self._outputs.values()}
        known = {name.rpartition(":")[0] for name in self._calls}
        for module in sorted(self._unknown & known - compared - found.stages):
            unfit.setdefault((module, OUTPUT), "it is nested differently")
        return unfit

    def _match(self, module: str, path: str, replicas: Sequence[Replica]) -> None:
        fitted: set[int] = set()
        for key in self._calls[f"{module}:{path}"]:
            target = self.baseline.targets[key]
            if not math.isfinite(allowed := target.allowed()[0]):
                self._unfit[module, path] = "it overflows or changes shape in the reference itself"
                continue
            if matches := [(r, m) for r in replicas if (m := nearest(r.value, target))]:
                self._outputs[key] = Output(module, path, target, matches)
                fitted.update(rank for replica, _ in matches for rank in replica.ranks)
            if self.baseline.may_have_ties:
                self.samples += [
                    Sample(key, m.shape, m.region, m.value, allowed) for _, m in matches
                ]
        if left := [replica for replica in replicas if not replica.ranks & fitted]:
            shapes = f"shape {tuple(left[0].value.shape)} against {tuple(target.truth.shape)}"
            self._unfit.setdefault((module, path), shapes)

    def _stages(self) -> set[str]:
        """A later stage of a pipeline gets an input that the whole module never has."""
        return {
            module
            for module, inputs in self._inputs.items()
            if not all(self._is_an_input(module, replicas) for replicas in inputs)
        }

    def _is_an_input(self, module: str, replicas: Sequence[Replica]) -> bool:
        keys = [key for key in self.baseline.targets if key.startswith(f"{module}:{INPUT}")]
        fed: set[int] = set()
        for target in map(self.baseline.targets.__getitem__, keys):
            for replica in replicas:
                match = nearest(replica.value, target)
                if match and match.errors[0] <= DILUTION**0.5 * target.allowed()[0]:
                    fed |= replica.ranks
        return all(replica.ranks <= fed for replica in replicas)

    def _findings(self) -> Findings:
        """Once every output is taken, only another sample of the noise changes them."""
        if (runs := self.baseline.perturbed_runs) not in self._found_after:
            self._found_after[runs] = self._find()
        return self._found_after[runs]

    def _find(self) -> Findings:
        stages = self._stages()
        outputs = [self._outputs[key] for key in self.baseline.targets if key in self._outputs]
        judged = [(output, output.row()) for output in outputs if output.module not in stages]
        diverged = {output.module for output, row in judged if row}
        sound = [output for output, _ in judged if output.module not in diverged]
        rows: list[Row] = []
        doubtful: list[tuple[Output, Row]] = []
        for output, row in reversed(judged):
            if row is None or _is_excused(output, row, sound):
                continue
            # Stages may pass activations by hand. Then the last is right, and nothing follows.
            may_be_a_stage = output.module in self.terms.incomplete and output.coverage() == 1
            spreads = any(later.ranks & row.ranks for later in rows)
            if may_be_a_stage and not spreads:
                doubtful.insert(0, (output, row))
            else:
                rows.insert(0, row)
        return Findings(stages, rows, doubtful)


def _is_excused(output: Output, row: Row, sound: Sequence[Output]) -> bool:
    """Inside a module that is right, a partial sum or another layout is no fault."""
    outer = [other.target for other in sound if encloses(other.module, output.module)]
    # But a slight error may just have drowned in the outer module's rounding.
    visible = (min(GROSS, DILUTION * t.allowed()[0] / (t.whole.size or 1)) for t in outer)
    return any(row.error is None or row.error > least for least in visible)


def _label(module: str, path: str) -> str:
    return (module or "the model itself") + ("" if path == OUTPUT else f" ({path})")


Region = tuple[slice | Tensor, ...]


@dataclass(frozen=True)
class Match:
    """`value` stands for `truth.reshape(shape)[region]`."""

    shape: torch.Size
    region: Region
    value: Tensor
    errors: list[float]
    """For each part of the target, scaled up to the whole tensor."""


def nearest(value: Tensor, target: Target) -> Match | None:
    """The slice of the reference's tensor that a rank's tensor is. None if none has its shape.

    It may be a microbatch, a run of positions or a share of the features. Nothing says which.
    """
    if (alike := _alike(value, target.truth)) is None:
        return None
    ours, truth = exact(alike[0]), alike[1]

    def best(regions: Iterator[Region]) -> tuple[float, Region, Tensor]:
        found = []
        for region in regions:
            part = truth[region]
            unpadded = ours[tuple(map(slice, part.shape))]
            error = distance(unpadded, part) * math.sqrt(truth.numel() / part.numel())
            found.append((error, region, unpadded))
        return min(found, key=lambda item: item[0], default=(math.inf, (), ours))

    allowed = min(target.allowed())
    error, region, unpadded = best(_blocks(ours.shape, truth.shape))
    if error > allowed and ours.shape != truth.shape:
        # Picking the nearest rows flatters a wrong tensor, but not by this much.
        scattered = best(_scattered(ours, truth))
        if scattered[0] <= max(allowed, error / 2):
            error, region, unpadded = scattered
    errors = [error]
    if len(target.parts) > 1:
        filled, scale = truth.clone(), math.sqrt(truth.numel() / unpadded.numel())
        filled[region] = unpadded
        errors += [scale * e for e in target.errors(filled.reshape(target.truth.shape))[1:]]
    return Match(truth.shape, region, unpadded, errors)


def _alike(value: Tensor, truth: Tensor) -> tuple[Tensor, Tensor] | None:
    """The two with as many dimensions. Tokens may be flattened in one, and heads too."""
    if value.ndim != truth.ndim:
        if value.numel() == truth.numel():
            return value.reshape(truth.shape), truth
        if min(value.ndim, truth.ndim) < 2:
            return None
        value, truth = value.flatten(0, -2), truth.flatten(0, -2)
    fits = all(ours <= theirs for ours, theirs in zip(value.shape, truth.shape, strict=True))
    return (value, truth) if fits else None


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
