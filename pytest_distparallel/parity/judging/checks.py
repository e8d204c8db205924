"""For each check of named tensors, what is expected and how a failure is worded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from pytest_distparallel.parity.conclusion import CannotCompare, Row, some, table
from pytest_distparallel.parity.judging.resume import lost_state
from pytest_distparallel.parity.judging.tensors import Expected, TensorJudge
from pytest_distparallel.parity.measures import epsilon, exact, is_discrete
from pytest_distparallel.parity.names import (
    GRADIENT_NORM,
    LOSS,
    OUTPUT,
    parameter_behind,
    parameters_of,
)
from pytest_distparallel.parity.tolerance import Target
from pytest_distparallel.parity.unsharded import programs
from pytest_distparallel.parity.unsharded.baseline import Baseline
from pytest_distparallel.parity.unsharded.programs import NOT_A_LOSS, RETURNED

FORWARD_FAULT = "The loss is wrong too, so look in the forward pass."


def gradients(baseline: Baseline) -> Expected:
    if not (targets := baseline.gradients):
        raise CannotCompare(NOT_A_LOSS)
    model = baseline.model.model
    leaves = programs.leaves_of(model, baseline.model.batch)
    trainable = [name for name, p in parameters_of(model) if p.requires_grad and name in leaves]
    return Expected(
        {LOSS: baseline.targets[RETURNED + OUTPUT], **targets},
        _explain_gradients,
        baseline,
        required=trainable,
        zero={n: "unused" if n in trainable else "frozen" for n in leaves if n not in targets},
        inert=baseline.cancelled,
    )


def outputs(baseline: Baseline) -> Expected:
    returned = {n: target for n, target in baseline.targets.items() if n.startswith(RETURNED)}
    targets = {name.lstrip(RETURNED): target for name, target in returned.items()}
    texts = {name.lstrip(RETURNED): forms for name, forms in baseline.texts.items()}
    required = [*targets, *(name for name, forms in texts.items() if None not in forms)]
    # An auxiliary loss that is switched off is zero on purpose.
    scalars = [n for n, t in targets.items() if n != OUTPUT and not (t.truth.ndim or t.truth.any())]
    return Expected(
        targets, _explain_outputs, baseline, required, inert=scalars, texts=texts, are_outputs=True
    )


def gradient_norm(baseline: Baseline) -> Expected:
    return Expected(baseline.targets, _explain, baseline)


def trained_weights(baseline: Baseline) -> Expected:
    targets = {n: target for n, target in baseline.targets.items() if not parameter_behind(n)}
    if diverged := [name for name, target in targets.items() if math.isinf(target.whole.noise)]:
        raise CannotCompare(
            f"training the unsharded model gives NaN or overflows ({some(diverged)}): "
            "lower the learning rate, or keep the weights in float32"
        )
    parameters = dict(parameters_of(baseline.model.model))
    start = programs.weights(baseline.model.model)
    trainable = [name for name in start if name in parameters and parameters[name].requires_grad]
    # Buffers that training leaves alone are constants, which a rank may shard as it likes.
    constants = {
        name
        for name, before in start.items()
        if name not in parameters
        and (name not in targets or torch.equal(exact(before), targets[name].truth))
    }
    used = baseline.first_step.gradients.keys() or trainable
    unused = {n for n in parameters.keys() - used if n in targets and not targets[n].whole.signal}
    inert = unused | baseline.cancelled
    return Expected(targets, _explain_training, baseline, trainable, {}, constants, inert)


def training_state(baseline: Baseline) -> Expected:
    targets = {n: target for n, target in baseline.targets.items() if parameter_behind(n)}
    return Expected(targets, _explain, baseline)


def starting_weights(baseline: Baseline) -> Expected:
    start = programs.weights(baseline.model.model)
    targets = {name: Target(exact(w), w, baseline.coarsest) for name, w in start.items()}
    return Expected(targets, _explain_starting_weights)


def _explain_gradients(rows: Sequence[Row], judge: TensorJudge) -> str:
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
    return "\n".join([headline, "", table(rows), "", *notes, *_hints(judge, rows, total)])


def _explain(rows: Sequence[Row], judge: TensorJudge, cause: str | None = None) -> str:
    lines = [f"{rows[0].name} is wrong{rows[0].where}", "", table(rows)]
    hints = [cause] if cause else _hints(judge, rows, len(judge.compared))
    return "\n".join([*lines, "", *hints] if hints else lines)


def _explain_outputs(rows: Sequence[Row], judge: TensorJudge) -> str:
    truths = [judge.expected.targets[row.subject].truth for row in rows if row.subject]
    if len(truths) == len(rows) and not any(is_discrete(t) and not t.ndim for t in truths):
        return _explain(rows, judge)
    return _explain(
        rows,
        judge,
        "Outputs that may differ from rank to rank, such as a count or a cache, "
        "go in shards= or allow_weak=.",
    )


def _explain_training(rows: Sequence[Row], judge: TensorJudge) -> str:
    assert judge.expected.baseline
    if any(row.name.startswith(f"{LOSS} at step") and row.allowed is None for row in rows):
        raise CannotCompare(
            "losses= needs the function that step(model) returns to return its loss"
        )
    if any(row.name.startswith(f"{GRADIENT_NORM} at step") and row.allowed is None for row in rows):
        raise CannotCompare(
            "grad_norms= needs the function that step(model) returns to return (loss, norm)"
        )
    return _explain(rows, judge, lost_state(judge.expected.baseline, judge.samples))


def _explain_starting_weights(rows: Sequence[Row], judge: TensorJudge) -> str:
    differing = [row for row in rows if row.error is not None]
    if not differing:
        return ""
    first = replace(differing[0], name=some([row.name for row in differing], most=1))
    return (
        f"The weights themselves differ from the reference's: {first.name}{first.where}. "
        "They were cut or loaded wrongly, built from another seed, or already stepped."
    )


def _hints(judge: TensorJudge, rows: Sequence[Row], total: int) -> list[str]:
    baseline, hints = judge.expected.baseline, []
    assert baseline
    errors = [row.error for row in rows if row.error is not None and (row.allowed or 0) < 0.1]
    precise = epsilon(baseline.coarsest) < 1e-4
    has_a_form = any(row.is_systematic for row in rows)
    if precise and not has_a_form and len(errors) > total / 2 and max(errors) < 0.05:
        hints.append(
            "These errors are the size of 16-bit rounding. If the sharded run uses mixed "
            "precision, give Reference compute_dtype=, or put autocast inside loss_fn."
        )
    if errors and any(map(_uses_batch_statistics, baseline.model.model.modules())):
        hints.append(
            "BatchNorm is in training mode, so splitting the batch changes its statistics: "
            "use SyncBatchNorm in the sharded model, or eval() in both."
        )
    return hints


def _uses_batch_statistics(module: nn.Module) -> bool:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return isinstance(module, kinds) and module.training
