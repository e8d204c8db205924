"""What a program should give: its float64 results, and how far rounding strays from them.

One run can round luckily, above all for a scalar. So before anything fails, the reference runs up
to 8 more times, with a quarter of its weights and inputs moved by one unit in the last place and,
in float32, its loss rescaled. The largest distance becomes the noise.

A gradient that cancels by symmetry leaves a trace of rounding, where a product with zero leaves
none. If both precisions give exactly zero, the float64 run is repeated from slightly other weights,
with every result disturbed. Adam turns such a trace into whole steps, so a weight that cancels in
part, as a fused bias does, must also match without that part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.measures import HUGE, exact, is_discrete, magnitude
from pytest_distparallel.parity.names import parameter_behind
from pytest_distparallel.parity.tolerance import CANCELLED, Target, experts_in
from pytest_distparallel.parity.unsharded import programs, soundness
from pytest_distparallel.parity.unsharded.choices import Choices
from pytest_distparallel.parity.unsharded.programs import Program
from pytest_distparallel.parity.unsharded.runs import Outcome, Unsharded

PERTURBED_RUNS = 8
SEARCH_WORK, FEWEST_TRIALS, MOST_TRIALS = 5e9, 4, 256
"""A search for the cause of a mismatch gets about a quarter of a minute."""


class Baseline:
    """A target for each result of one program."""

    def __init__(
        self,
        model: Unsharded,
        program: Program,
        first_step: Baseline | None,
        *,
        start: Mapping[str, Tensor] | None = None,
        choices: Choices | None = None,
    ) -> None:
        """`start` holds the weights before training. The choices are by default the device's."""
        self.model, self.program, self._start = model, program, start or {}
        self._first_step = first_step
        self.perturbed_runs = 0
        own = model.in_own_precision(program, choices or {})
        truth = model.in_float64(program, own.choices)
        if truth.drawers:
            again = model.in_float64(program, own.choices, other_draws=True)
            soundness.refuse_if_random(truth, again)
        if not (truth.results or truth.texts):
            raise CannotCompare("loss_fn returned no tensor: return the loss or the outputs")
        self.choices, self.coarsest = truth.choices, own.coarsest
        self.longest_softmax = own.longest_softmax
        self.trials = int(min(max(SEARCH_WORK // (truth.work or 1), FEWEST_TRIALS), MOST_TRIALS))
        self.targets = self._targets(own, truth)
        self.texts = {n: (text, truth.texts.get(n, text)) for n, text in own.texts.items()}
        self.cancelled: set[str] = first_step.cancelled if first_step else self._cancelled()

    @classmethod
    def of_first_step(cls, model: Unsharded) -> Baseline:
        baseline = cls(model, programs.step, None)
        soundness.check_kernels(
            model, baseline.targets, baseline.choices, baseline.coarsest, baseline.longest_softmax
        )
        return baseline

    @property
    def first_step(self) -> Baseline:
        return self._first_step or self

    @property
    def gradients(self) -> dict[str, Target]:
        """For a baseline of one step."""
        return {n: t for n, t in self.targets.items() if not n.startswith(programs.RETURNED)}

    @property
    def may_have_ties(self) -> bool:
        return any(c.is_rounded for c in self.choices.values())

    def of(self, program: Program, start: Mapping[str, Tensor] | None = None) -> Baseline:
        """The baseline of another program."""
        if self.first_step.has_changed():
            raise CannotCompare(
                "the reference no longer computes what it did when it was made: sharding changed "
                "a class or a global that it uses. Undo that before this check"
            )
        return Baseline(self.model, program, self.first_step, start=start)

    def choosing(self, choices: Choices) -> Baseline:
        """The same program's, had it made these choices. Ask `has_changed` first."""
        return Baseline(
            self.model, self.program, self.first_step, start=self._start, choices=choices
        )

    def refine_while(self, is_wrong: Callable[[], object]) -> None:
        """One run can round luckily, so take more samples of the noise while they might help."""
        # A copy that now shares the sharded model's bug would report the bug as noise.
        if self.perturbed_runs == PERTURBED_RUNS or not is_wrong() or self.has_changed():
            return
        while self.perturbed_runs < PERTURBED_RUNS and is_wrong():
            nudges = torch.Generator().manual_seed(self.perturbed_runs)
            # Ranks divide the loss by other counts, and a constant rounds alike for every token.
            # That is lost in the rounding of 16 bits, where a scale would only add noise.
            scale = 1 if self.coarsest.itemsize <= 2 else 1 - (2 * self.perturbed_runs + 1) / 32
            results = self.model.in_own_precision(self.program, self.choices, nudges, scale).results
            for name, target in self.targets.items():
                if (value := results.pop(name, None)) is not None:
                    target.sample(value)
            self.perturbed_runs += 1

    def has_changed(self) -> bool:
        """Whether sharding has patched a class or a global that the copy uses."""
        # Only the first step's baseline outlives a check. Any other was made just after asking.
        if self._first_step:
            return False
        try:
            again = self.model.in_own_precision(programs.step, self.choices).results
        except CannotCompare:
            return True
        # Kernels need not be deterministic, and a few numbers say little about their noise.
        return any(
            target.errors(again[name])[0]
            > target.allowed()[0] * (1 if target.truth.numel() > 7 else 10)
            for name, target in self.targets.items()
            if name in again
        )

    def _cancelled(self) -> set[str]:
        """Gradients that are zero by symmetry, as that of a bias before a softmax is."""
        wholes = {name: target.whole for name, target in self.gradients.items()}
        traces = _traces({name: whole.signal for name, whole in wholes.items()})
        found = {name for name in traces if wholes[name].signal or wholes[name].noise}
        if traces == found:
            return found
        # Terms can cancel exactly. With every result disturbed a little they leave a trace, where
        # a product with zero stays zero, and one with a weight that starts at zero becomes large.
        draws = torch.Generator().manual_seed(0)

        def disturb(tensor: Tensor) -> None:
            tensor *= 1 + 1e-15 * torch.randn(
                tensor.shape, generator=draws, dtype=tensor.dtype, device="cpu"
            )

        try:
            results = self.model.in_float64(programs.step_from_other_weights, {}, disturb).results
        except CannotCompare:
            return found
        sizes = {name: magnitude(results[name]) for name in wholes if name in results}
        return found | {name for name in traces & _traces(sizes) if sizes[name]}

    def _telling(self, name: str) -> Tensor | None:
        """Where a weight's first gradient does not cancel, if it does in some places."""
        gradient = self.first_step.targets.get(name)
        if gradient is None or name in self.first_step.cancelled:
            return None
        sizes = gradient.truth.abs()
        telling = sizes > CANCELLED * sizes.max() if sizes.numel() else sizes.bool()
        return telling if sizes[~telling].any() else None

    def _targets(self, own: Outcome, truth: Outcome) -> dict[str, Target]:
        leaves = programs.leaves_of(self.model.model, self.model.batch)
        options = {c.scores.shape[1] for c in truth.choices.values() if c.is_rounded}
        targets = {}
        for name in truth.results | own.results:
            value, true = own.results.get(name), truth.results.get(name)
            # A gradient that one precision lacks is zero. Anything else, truth= does differently.
            if true is None and value is not None and name in leaves:
                true = torch.zeros_like(exact(value))
            if value is None and true is not None and name in leaves:
                value = torch.zeros_like(true)
            if value is not None and true is not None:
                owner = parameter_behind(name) or name
                is_parameter = isinstance(leaves.get(owner), torch.nn.Parameter)
                targets[name] = Target(
                    _with_lowest_of(value, true),
                    value,
                    own.coarsest,
                    start=self._start.get(name),
                    is_parameter=is_parameter,
                    experts=experts_in(owner, true.shape, options) if is_parameter else 0,
                    telling=self._telling(name) if name in self._start else None,
                )
        return targets


def _traces(sizes: Mapping[str, float]) -> set[str]:
    largest = max(sizes.values(), default=0)
    return {name for name, size in sizes.items() if size <= CANCELLED * largest}


def _with_lowest_of(own: Tensor, truth: Tensor) -> Tensor:
    """A mask of `finfo(dtype).min` is another number in float64. The model's own is right."""
    if is_discrete(truth) or truth.is_complex() or own.shape != truth.shape or not truth.numel():
        return truth
    if max(abs(float(extreme)) for extreme in torch.aminmax(truth)) < HUGE:
        return truth
    return exact(own).where(truth.isfinite() & (truth.abs() > HUGE), truth)
