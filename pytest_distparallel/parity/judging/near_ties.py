"""Telling a near-tie that the sharded run broke the other way from a fault.

The sharded run's choices are not known, but its results betray them: a flip that it made brings
the reference closer to those results, and any other flip moves it away.

The search takes at most 256 runs, and fewer for a large model. One number, such as a norm, is too
little to guide it.
"""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from pytest_distparallel.parity.conclusion import Conclusion, Row, some
from pytest_distparallel.parity.judging.samples import Sample
from pytest_distparallel.parity.measures import epsilon, exact, is_discrete, magnitude
from pytest_distparallel.parity.protocol import Check, Terms
from pytest_distparallel.parity.sharded.layout import Piece
from pytest_distparallel.parity.unsharded.baseline import Baseline
from pytest_distparallel.parity.unsharded.choices import Choices, Tie, flipped, near_ties
from pytest_distparallel.parity.unsharded.programs import Results
from pytest_distparallel.parity.unsharded.runs import Outcome
from pytest_distparallel.parity.weakness import Weakness, Why, inconclusive
from pytest_distparallel.wording import count

WIDTHS = (0.25, 0.5, 1.0)
"""The closest ties flip most often, so they are tried first."""
LEAST_GAIN = 1e-3
FEWEST_NUMBERS = 64
"""Fewer than these cannot tell one set of flips from another."""


class Judge(Check, Protocol):
    terms: Terms

    @property
    def samples(self) -> list[Sample]: ...

    def rows(self) -> list[Row]: ...

    def weaknesses(self) -> list[Weakness]: ...


class Comparison:
    """A check that, before it fails, judges again with the choices that the sharded run made."""

    def __init__(self, baseline: Baseline, make_judge: Callable[[Baseline], Judge]) -> None:
        self._baseline, self._make_judge = baseline, make_judge
        self._judge = make_judge(baseline)
        self._kept: list[Mapping[Piece, Tensor]] | None = [] if baseline.may_have_ties else None

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        self._judge.take(held)
        if self._kept is not None:
            self._kept.append(held)

    def conclusion(self) -> Conclusion:
        judge = self._judge
        # A copy that now shares the sharded model's bug would match it whatever was flipped.
        if not (self._kept and _is_unexplained(judge)) or self._baseline.has_changed():
            return judge.conclusion()
        search = Search(self._baseline, judge.samples)
        for choices in search.improvements():
            if not (judge := self._judged(self._baseline.choosing(choices))).rows():
                return replace(
                    judge.conclusion(),
                    near_ties=f"the sharded run broke {search.describe(search.taken)} the other "
                    "way, as rounding may. It was compared with a reference that "
                    "breaks them likewise.",
                )
            if not _is_unexplained(judge):
                break
        untried = search.untried()
        if untried and not any(row.is_systematic for row in judge.rows()):
            rows = judge.rows()
            if not self._judged(search.allowing_for(untried)).rows():
                tied = [Weakness(row.subject or row.name, Why.TIED) for row in rows]
                refused = judge.terms.allow_weak.refused([*tied, *judge.weaknesses()])
                return inconclusive(refused)
        return judge.conclusion()

    def _judged(self, baseline: Baseline) -> Judge:
        judge = self._make_judge(baseline)
        for held in self._kept or ():
            judge.take(held)
        return judge


class Search:
    """Flips near-ties one at a time in float64, and keeps each flip that lessens the misfit."""

    def __init__(self, baseline: Baseline, samples: Sequence[Sample]) -> None:
        self._baseline, self._choices = baseline, baseline.choices
        self._ties = near_ties(self._choices)
        step = epsilon(baseline.coarsest)
        self._scales = [(s, s.allowed + step * magnitude(exact(s.value))) for s in samples]
        self._misfit = self._misfit_of({n: target.truth for n, target in baseline.targets.items()})
        telling = sum(math.inf if is_discrete(s.value) else s.value.numel() for s in samples)
        self._trials = baseline.trials if telling >= FEWEST_NUMBERS else 0
        self._tried: set[object] = set()
        self._idle: set[object] = set()
        self._taken: dict[object, Tie] = {}

    @property
    def taken(self) -> list[Tie]:
        return list(self._taken.values())

    def untried(self) -> list[Tie]:
        return [
            t for t in self._ties if _kind(t) not in self._idle and _state(t) not in self._tried
        ]

    def improvements(self) -> Iterator[Choices]:
        self._drop_idle_kinds()
        for width in WIDTHS:
            if self._try_each(width):
                yield self._choices
        # Flips act on one another, so those refused at first may help now.
        if self._taken and self._trials:
            settled, self._tried = self._tried, set()
            improved = self._try_each(WIDTHS[-1])
            self._tried |= settled
            if improved:
                yield self._choices

    def allowing_for(self, ties: Sequence[Tie]) -> Baseline:
        """A baseline that admits what flipping some of these would do."""
        baseline, draws = self._baseline.choosing(self._choices), random.Random(0)
        likely = [tie for tie in ties if tie.width <= WIDTHS[1]]
        halves = [draws.sample(list(ties), (len(ties) + 1) // 2) for _ in range(3)]
        for some_ties in filter(None, [likely, *halves]):
            results = self._run(some_ties).results
            for name, target in baseline.targets.items():
                target.allow_for(results.get(name, target.truth * 0))
        return baseline

    def describe(self, ties: Sequence[Tie]) -> str:
        sites = Counter(self._choices[tie.key].site for tie in ties if tie.key in self._choices)
        return f"{count(len(ties), 'near-tie')} ({some(list(sites))})"

    def _drop_idle_kinds(self) -> None:
        """Many ties change nothing, such as the order within a top-k. One run shows it for all."""
        kinds: dict[object, list[Tie]] = defaultdict(list)
        for tie in self._ties:
            kinds[_kind(tie)].append(tie)
        for kind, ties in kinds.items():
            if len(ties) > 3 and self._trials > self._baseline.trials // 2:
                self._trials -= 1
                if abs(self._misfit_of(self._run(ties).results) - self._misfit) < LEAST_GAIN:
                    self._idle.add(kind)

    def _try_each(self, width: float) -> bool:
        before = self._misfit
        while self._trials and (tie := next((t for t in self.untried() if t.width <= width), None)):
            self._trials -= 1
            self._tried.add(_state(tie))
            outcome = self._run([tie])
            if (misfit := self._misfit_of(outcome.results)) < self._misfit - LEAST_GAIN:
                self._misfit, self._choices = misfit, outcome.choices
                self._ties = near_ties(outcome.choices)
                if not self._taken.pop(_identity(tie), None):
                    self._taken[_identity(tie)] = tie
        return self._misfit < before

    def _run(self, ties: Sequence[Tie]) -> Outcome:
        return self._baseline.model.in_float64(self._baseline.program, flipped(self._choices, ties))

    def _misfit_of(self, results: Results) -> float:
        """Logarithmic, so that a tensor with a real fault does not drown the others."""
        total = 0.0
        for sample, scale in self._scales:
            ratio = min(sample.error(results) / (scale or 1), 1e30)
            total += min(1, sample.value.numel() / 256) * math.log1p(ratio**2)
        return total


def _is_unexplained(judge: Judge) -> bool:
    return not all(row.is_systematic for row in judge.rows())


def _kind(tie: Tie) -> object:
    return tie.key[:2], tie.places


def _identity(tie: Tie) -> object:
    return tie.key, tie.row, frozenset(tie.options)


def _state(tie: Tie) -> object:
    """A tie is worth another try once an earlier flip has moved its scores."""
    return _identity(tie), round(4 * tie.width)
