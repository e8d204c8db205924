"""For each kind of check, what rank 0 expects and how it words a failure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from pytest_distparallel.parity.conclusion import (
    CannotCompare,
    Conclusion,
    Row,
    WeakCheckWarning,
    some,
    table,
)
from pytest_distparallel.parity.judging.tensors import Expected, Judge
from pytest_distparallel.parity.names import parameters_of
from pytest_distparallel.parity.nests import tensors_in
from pytest_distparallel.parity.sharded.layout import Piece
from pytest_distparallel.parity.tolerance import is_discrete, magnitude
from pytest_distparallel.parity.unsharded import programs
from pytest_distparallel.parity.unsharded.precision import epsilon, exact
from pytest_distparallel.parity.unsharded.programs import (
    GRADIENT_NORM,
    NOT_A_LOSS,
    OUTPUT,
    RETURNED,
)
from pytest_distparallel.parity.unsharded.runs import Baseline, Unsharded

LOSS = "loss"
FORWARD_FAULT = "The loss is wrong too, so look in the forward pass."
TOO_LOOSE = 0.5
"""At this relative tolerance, a gradient of half the right size would pass."""


@dataclass(frozen=True)
class Comparison:
    """A judge, and the wording of its rows."""

    judge: Judge
    explain: Callable[[Sequence[Row], Judge], str]

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        self.judge.take(held)

    def conclusion(self) -> Conclusion:
        if rows := self.judge.rows():
            return Conclusion(self.explain(rows, self.judge), compared=True)
        if not self.judge.compared:
            raise CannotCompare("no rank passed anything to compare")
        if (looseness := self.judge.looseness()) >= TOO_LOOSE:
            return Conclusion(
                f"rounding is so large that errors of {looseness:.0%} pass this check: use "
                "float32, a smaller model or, for weights, a larger learning rate",
                WeakCheckWarning,
            )
        return Conclusion()


def gradients(unsharded: Unsharded) -> Expected:
    baseline = unsharded.first_step
    sources = {name: name for name in baseline.truth if not name.startswith(RETURNED)}
    if not sources:
        raise CannotCompare(NOT_A_LOSS)
    leaves = {**programs.weights(unsharded.model), **dict(tensors_in(unsharded.batch, "batch"))}
    trainable = [name for name, p in parameters_of(unsharded.model) if p.requires_grad]
    trainable = [name for name in trainable if name in leaves]
    zero = {n: "unused" if n in trainable else "frozen" for n in leaves if n not in sources}
    return Expected(baseline, {LOSS: RETURNED + OUTPUT, **sources}, trainable, zero)


def outputs(unsharded: Unsharded) -> Expected:
    baseline = unsharded.first_step
    sources = {n.removeprefix(RETURNED): n for n in baseline.truth if n.startswith(RETURNED)}
    return Expected(baseline, sources, list(sources))


def gradient_norm(unsharded: Unsharded, norm_type: float) -> Expected:
    baseline = unsharded.baseline(lambda run: programs.gradient_norm(norm_type, run))
    return Expected(baseline, {GRADIENT_NORM: GRADIENT_NORM})


def trained_weights(unsharded: Unsharded, training: programs.Program) -> Expected:
    baseline, start = unsharded.baseline(training), programs.weights(unsharded.model)
    if diverged := [name for name, noise in baseline.noise.items() if noise == float("inf")]:
        raise CannotCompare(
            f"training the unsharded model gives NaN or overflows ({some(diverged)}): "
            "lower the learning rate, or keep the weights in float32"
        )
    parameters = dict(parameters_of(unsharded.model))
    # A few roundings of every weight would hide a whole update, so allow those of one weight.
    for name in parameters.keys() & start.keys():
        if (after := baseline.truth[name]).numel() and not is_discrete(after):
            baseline.sizes[name] = magnitude(after - exact(start[name])) + float(after.abs().max())
    # Buffers that training leaves alone are constants, which a rank may shard as it likes.
    constants = frozenset(
        name
        for name, before in start.items()
        if name not in parameters and torch.equal(exact(before), baseline.truth[name])
    )
    required = [name for name in start if name in parameters and parameters[name].requires_grad]
    return Expected(baseline, {n: n for n in baseline.truth}, required, {}, start, constants)


def starting_weights(unsharded: Unsharded) -> Expected:
    start = programs.weights(unsharded.model)
    truth = {name: exact(tensor) for name, tensor in start.items()}
    dtypes = {name: tensor.dtype for name, tensor in start.items()}
    baseline = Baseline(truth, dtypes, dict.fromkeys(truth, 0.0), unsharded.first_step.coarsest)
    return Expected(baseline, {name: name for name in truth})


def explain_gradients(unsharded: Unsharded, rows: Sequence[Row], judge: Judge) -> str:
    wrong = [row for row in rows if row.name != LOSS]
    total = len({*judge.compared, *judge.expected.required} - {LOSS})
    if not wrong:
        return (
            f"the loss is wrong{rows[0].where}, though every gradient matches\n\n{table(rows)}"
            "\n\nPass the loss of the whole batch, not one rank's or one microbatch's share."
        )
    notes = [f"{len(wrong)} of {total} gradients are wrong, listed in backward order."]
    if len(wrong) < len(rows):
        notes.append(FORWARD_FAULT)
    elif LOSS in judge.compared:
        notes.append("The loss matches.")
    headline = f"the first wrong gradient is {wrong[0].name}{wrong[0].where}"
    return "\n".join([headline, "", table(rows), "", *notes, *_hints(unsharded, rows, total)])


def explain(unsharded: Unsharded, rows: Sequence[Row], judge: Judge) -> str:
    lines = [f"{rows[0].name} is wrong{rows[0].where}", "", table(rows)]
    hints = _hints(unsharded, rows, len(judge.compared))
    return "\n".join([*lines, "", *hints] if hints else lines)


def explain_starting_weights(unsharded: Unsharded, rows: Sequence[Row], judge: Judge) -> str:
    differing = [row for row in rows if row.error is not None]
    if not differing:
        return ""
    first = replace(differing[0], name=some([row.name for row in differing], most=1))
    return (
        f"The weights themselves differ from the reference's: {first.name}{first.where}. "
        "They were cut or loaded wrongly, built from another seed, or already stepped."
    )


def _hints(unsharded: Unsharded, rows: Sequence[Row], total: int) -> list[str]:
    hints = []
    errors = [row.error for row in rows if row.error is not None and (row.allowed or 0) < 0.1]
    precise = epsilon(unsharded.first_step.coarsest) < 1e-4
    if precise and len(errors) > total / 2 and max(errors) < 0.05:
        hints.append(
            "These errors are the size of 16-bit rounding. If the sharded run uses mixed "
            "precision, give Reference compute_dtype=, or put autocast inside loss_fn."
        )
    if errors and any(map(_uses_batch_statistics, unsharded.model.modules())):
        hints.append(
            "BatchNorm is in training mode, so splitting the batch changes its statistics: "
            "use SyncBatchNorm in the sharded model, or eval() in both."
        )
    return hints


def _uses_batch_statistics(module: nn.Module) -> bool:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return isinstance(module, kinds) and module.training
