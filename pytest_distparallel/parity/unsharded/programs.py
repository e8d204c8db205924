"""What the unsharded model is made to compute in one pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.names import GRADIENT_NORM, OUTPUT, buffers_of, parameters_of, walk
from pytest_distparallel.parity.values import copy_with, inputs_in, recording, tensors_in, texts_in

RETURNED = "."
"""Starts the names of what loss_fn returns, since a model may have a layer called "output"."""
NOT_A_LOSS = (
    "loss_fn did not return a scalar with a gradient, or the Reference was made under no_grad: "
    "return the loss alone, or check what it returns with assert_outputs_match"
)

Results = dict[str, Tensor]


@dataclass
class Run:
    """A fresh copy of the model, in the precision of one run."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any]
    own_batch: object
    convert_input: Callable[[Tensor], Tensor]
    convert_weight: Callable[[Tensor], Tensor]
    loss_scale: float = 1.0
    """Undone afterwards, so it only changes how the backward pass rounds."""
    keeps_updates: bool = False
    """Whether what is done by hand to the weights swapped in must reach the stored ones."""
    texts: dict[str, str | None] = field(default_factory=dict)
    """Results that are no numbers, which a program leaves here."""
    _lent: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)

    def batch(self, batch: object) -> object:
        return copy_with(batch, self.convert_input)

    @contextmanager
    def computing(self) -> Iterator[None]:
        self.swap_in()
        yield
        self.swap_out()

    def swap_in(self) -> None:
        """Gives the model the weights to compute with. An optimizer steps the stored ones."""
        for parameter in () if self._lent else self.model.parameters():
            stored = parameter.data
            if (lent := self.convert_weight(stored)) is not stored:
                self._lent.append((parameter, stored, lent.clone() if self.keeps_updates else lent))
                _set_data(parameter, lent)

    def swap_out(self) -> None:
        while self._lent:
            parameter, stored, lent = self._lent.pop()
            if self.keeps_updates and not torch.equal(parameter.data, lent):
                stored += parameter.data.to(stored.dtype) - lent.to(stored.dtype)
            _set_data(parameter, stored)

    def backward(self, batch: object) -> Tensor:
        with self.computing():
            loss = self.loss_fn(self.model, self.batch(batch))
            if not _is_loss(loss):
                raise CannotCompare(NOT_A_LOSS)
            loss.backward()
        return loss.detach().reshape(())

    def gradient_norm(self, norm_type: float = 2.0) -> Tensor:
        gradients = [p.grad.to_dense() for p in self.model.parameters() if p.grad is not None]
        return nn.utils.get_total_norm(gradients, norm_type)


Program = Callable[[Run], Results]


def step(run: Run) -> Results:
    """The outputs, then if they are a loss every gradient, in the order that they finish."""
    batch = run.batch(run.own_batch)
    leaves = leaves_of(run.model, batch)
    finished: dict[str, None] = {}
    with run.computing():
        for name, leaf in leaves.items():
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(partial(_move_last, finished, name))
        output = run.loss_fn(run.model, batch)
        results = {path: t.detach() for path, t in tensors_in(output, RETURNED + OUTPUT)}
        run.texts = texts_in(output, RETURNED + OUTPUT)
        if _is_loss(output):
            output.backward(torch.full_like(output, run.loss_scale))
        found = {name: leaves[name].grad for name in finished}
    gradients = {name: g.to_dense() for name, g in found.items() if g is not None}
    if run.loss_scale != 1:
        gradients = {name: g / run.loss_scale for name, g in gradients.items()}
    return results | gradients


def step_from_other_weights(run: Run) -> Results:
    draws = torch.Generator().manual_seed(0)
    for parameter in run.model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.01 * torch.randn(parameter.shape, generator=draws)
    return step(run)


def gradient_norm(norm_type: float, run: Run) -> Results:
    run.backward(run.own_batch)
    return {GRADIENT_NORM: run.gradient_norm(norm_type)}


def module_outputs(inputs_of: frozenset[str], run: Run) -> Results:
    """Keyed "module:path:call", in the order that the calls return."""
    modules, calls, results = dict(walk(run.model)), Counter[str](), {}
    with run.computing(), recording(modules, inputs_of) as records, torch.no_grad():
        run.loss_fn(run.model, run.batch(run.own_batch))
    for module, path, tensor in records:
        results[f"{module}:{path}:{calls[f'{module}:{path}']}"] = tensor
        calls[f"{module}:{path}"] += 1
    return results


def weights(model: nn.Module) -> Results:
    tensors = _distinct([*buffers_of(model), *parameters_of(model)])
    return {name: tensor.detach() for name, tensor in tensors.items()}


def leaves_of(model: nn.Module, batch: object) -> Results:
    """What can have a gradient."""
    return _distinct([*parameters_of(model), *inputs_in(batch)])


def _set_data(parameter: Tensor, data: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    parameter.data = data
    parameter.grad = None if gradient is None else gradient.to(data.dtype)


def _is_loss(output: object) -> bool:
    return isinstance(output, Tensor) and output.numel() == 1 and output.requires_grad


def _distinct(tensors: Sequence[tuple[str, Tensor]]) -> Results:
    """Each tensor under its first name."""
    first: dict[int, str] = {}
    return {first.setdefault(id(tensor), name): tensor for name, tensor in tensors}


def _move_last(order: dict[str, None], name: str, leaf: Tensor) -> None:
    order.pop(name, None)
    order[name] = None
