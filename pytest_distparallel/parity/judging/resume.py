"""Recognising a training run that lost its optimizer state on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.judging.samples import Sample
from pytest_distparallel.parity.unsharded.baseline import Baseline
from pytest_distparallel.parity.unsharded.programs import Results
from pytest_distparallel.parity.unsharded.training import Lost, Training

FEWEST_POINTS = 5


def lost_state(baseline: Baseline, samples: Sequence[Sample]) -> str | None:
    """Trains the reference again with an interruption, to see if that gives the same results."""
    training = baseline.program
    assert isinstance(training, Training)

    def misfit(results: Results) -> float:
        """The mean of the errors, each in units of its allowance."""
        ratios = [s.error(results) / s.allowed for s in samples if s.allowed]
        return sum(ratios) / len(ratios) if ratios else 0

    @cache
    def misfit_if(lost: Lost, step: int) -> float:
        program = replace(training, interruption=(step, lost))
        try:
            return misfit(baseline.model.in_float64(program, baseline.choices).results)
        except CannotCompare:  # an optimizer that cannot go on without its state
            return math.inf

    unexplained = misfit({name: target.truth for name, target in baseline.targets.items()})
    if len(training.batches) < 2 or not 0 < unexplained < math.inf:
        return None
    points = max(FEWEST_POINTS, baseline.trials // 2)
    for lost in Lost if training.step else [Lost.STATE]:
        step = least(partial(misfit_if, lost), range(1, len(training.batches)), points)
        if misfit_if(lost, step) <= min(unexplained / 2, max(2, unexplained / 100)):
            return (
                f"The results are those of a run that lost {lost.value} after step {step}, and "
                f"so parted at step {step + 1}. If it resumed there, the checkpoint did not "
                "restore that: a new optimizer's state_dict() has no entries to load into."
            )
    return None


def least(cost: Callable[[int], float], steps: range, points: int) -> int:
    """The step of least cost. Where they are too many to try, it closes in on the best so far."""
    while len(steps) > points:
        stride = math.ceil(len(steps) / points)
        best = steps.index(min(steps[::stride], key=cost))
        steps = steps[max(0, best - stride + 1) : best + stride]
    return min(steps, key=cost)
