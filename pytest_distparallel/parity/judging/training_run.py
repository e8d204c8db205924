"""Judging a training run, whose weights alone may say nothing of the gradients' scale.

Adam and its kin take the same steps when a gradient is doubled, and clipping does when all are.
So the reference measures how far each result would move. Where a weight would not, the
optimizer's state or the last gradient has to match in its place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial

from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion, Row, table
from pytest_distparallel.parity.judging import checks
from pytest_distparallel.parity.judging.samples import Sample
from pytest_distparallel.parity.judging.tensors import TensorJudge
from pytest_distparallel.parity.names import (
    GRADIENT,
    GRADIENT_NORM,
    at_step,
    parameter_behind,
    state_name,
)
from pytest_distparallel.parity.protocol import Terms
from pytest_distparallel.parity.sharded.layout import Piece
from pytest_distparallel.parity.unsharded import doubling
from pytest_distparallel.parity.unsharded.baseline import Baseline
from pytest_distparallel.parity.unsharded.programs import Results, Run
from pytest_distparallel.parity.unsharded.training import Training
from pytest_distparallel.parity.weakness import Weakness, Why, inconclusive, shows


class TrainingJudge:
    def __init__(self, baseline: Baseline, terms: Terms) -> None:
        assert isinstance(baseline.program, Training)
        self.terms, self._baseline, self._training = terms, baseline, baseline.program
        self._weights = TensorJudge(checks.trained_weights(baseline), terms)
        self._state = TensorJudge(checks.training_state(baseline), terms)
        self._offered: dict[str, list[Mapping[Piece, Tensor]]] = defaultdict(list)

    @property
    def samples(self) -> list[Sample]:
        return self._weights.samples + self._state.samples

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        name = next(iter(held)).name
        if (parameter := parameter_behind(name)) is None:
            self._weights.take(held)
        elif name in self._state.expected.targets and any(t.any() for t in held.values()):
            self._offered[parameter].append(held)

    def rows(self) -> list[Row]:
        if rows := self._weights.rows():
            return rows
        wrong, witnesses = self._consult()
        # One witness is enough: a gradient may be left over from another backward pass.
        return [
            row for row in wrong if not witnesses.get(parameter_behind(row.subject) or "", True)
        ]

    def conclusion(self) -> Conclusion:
        if self._weights.rows() or not self._weights.compared:
            return self._weights.conclusion()
        if rows := self.rows():
            return Conclusion(
                f"{rows[0].name} is wrong{rows[0].where}\n\n{table(rows)}\n\n"
                "The weights match, but this optimizer cancels the scale of the gradients, so its "
                "state and the gradients that the last step left were compared too.",
                compared=True,
            )
        return inconclusive(self.terms.allow_weak.refused(self.weaknesses()))

    def weaknesses(self) -> list[Weakness]:
        found, targets = self._weights.weaknesses(), self._baseline.targets
        _, witnesses = self._consult()
        for name in (name for name in witnesses if not witnesses[name]):
            gradient = targets.get(state_name(name, GRADIENT))
            is_idle = gradient is not None and not gradient.whole.signal
            if not self._moves_the_norm(name):
                found.append(Weakness(name, Why.UNTRAINED if is_idle else Why.UNSCALED))
        named = {weakness.name for weakness in found}
        has_norms = any(name.startswith(GRADIENT_NORM) for name in self._weights.compared)
        if not has_norms and (self._training.max_norm or self._training.step):
            rest = (name for name in self._trained() if name not in named)
            for name in rest:
                if not any(map(self._shows_a_common_factor, [name, *witnesses.get(name, [])])):
                    found.append(Weakness(name, Why.CLIPPED))
        return found

    def _trained(self) -> list[str]:
        """The weights whose scale is in question: those that are otherwise well checked."""
        expected = self._weights.expected
        weak = {w.name for w in self._weights.weaknesses() if w.expert is None}
        return [
            name
            for name, target in expected.targets.items()
            if name in expected.required and target.truth.numel()
            if not (name in expected.inert or name in weak or self.terms.allow_weak.covers(name))
        ]

    def _consult(self) -> tuple[list[Row], dict[str, list[str]]]:
        """Of the weights that hide their scale: the wrong states, and for each the right ones."""
        blind = [name for name in self._trained() if not self._shows_its_own_factor(name)]
        for held in (held for name in blind for held in self._offered.pop(name, ())):
            # As when only some of the ranks that share a weight still have its gradient.
            with suppress(CannotCompare):
                self._state.take(held)
        rows = self._state.rows()
        # Another optimizer than the reference's may lay out its state in any way.
        unusable = {row.subject for row in rows} | self._state.unjudged
        witnesses: dict[str, list[str]] = {name: [] for name in blind}
        for name in self._state.compared:
            if name not in unusable and self._shows_its_own_factor(name):
                witnesses.get(parameter_behind(name) or "", []).append(name)
        return [row for row in rows if row.subject], witnesses

    def _shows_its_own_factor(self, name: str) -> bool:
        target = self._baseline.targets[name]
        if name.endswith(state_name("", GRADIENT)):
            return shows(target, target.whole.signal)
        if name in self._own_changes:
            return shows(target, float(self._own_changes[name]))
        return self._shows_a_common_factor(name)

    def _shows_a_common_factor(self, name: str) -> bool:
        return shows(self._baseline.targets[name], float(self._common_changes.get(name, 0)))

    def _moves_the_norm(self, name: str) -> bool:
        """Whether the last step's norm was compared, and would show this gradient doubled."""
        targets, last = self._baseline.targets, at_step(GRADIENT_NORM, len(self._training.batches))
        sizes = {
            n: t.whole.signal for n, t in targets.items() if n.endswith(state_name("", GRADIENT))
        }
        if last not in self._weights.compared or not (total := math.hypot(*sizes.values())):
            return False
        share = sizes.get(state_name(name, GRADIENT), 0) / total
        return shows(targets[last], targets[last].whole.signal * (math.sqrt(1 + 3 * share**2) - 1))

    @cached_property
    def _own_changes(self) -> Results:
        return self._probe(doubling.change_after_clipping)

    @cached_property
    def _common_changes(self) -> Results:
        return self._probe(doubling.change_before_clipping)

    def _probe(self, probe: Callable[[Training, Run], Results]) -> Results:
        # With no choices held, since a twin's comparisons would be given the reference's.
        return self._baseline.model.in_float64(partial(probe, self._training), {}).results
