"""Training the unsharded model with doubled gradients, to learn which results would show that."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_distparallel.parity.names import state_name
from pytest_distparallel.parity.unsharded.programs import Results, Run, leaves_of
from pytest_distparallel.parity.unsharded.training import Training, state_of
from pytest_distparallel.parity.values import copy_with

Sizes = dict[str, list[float]]
"""For each weight, the norm of the gradient that an optimizer got at each of its steps."""


def with_every_gradient_doubled(training: Training, run: Run) -> Results:
    """As a sum for an average would double them: before any clipping."""
    for parameter in run.model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: 2 * gradient)
    return training(run)


def change_if_own_gradient_is_doubled(training: Training, sizes: Sizes, run: Run) -> Results:
    """How far each weight and each state would move, where an optimizer steps that very weight.

    Each optimizer has a twin that takes the same steps with doubled gradients. Training with them
    instead would mislead, as one weight that moves changes the gradients of all the others.
    This also fills `sizes`.
    """
    twins: dict[Optimizer, _Twin] = {}
    names = {parameter: name for name, parameter in leaves_of(run.model, None).items()}

    def before(optimizer: Optimizer, has_closure: bool) -> None:
        for name, gradient in () if has_closure else _gradients(optimizer, names):
            sizes.setdefault(name, []).append(float(gradient.norm()))
        twins.setdefault(optimizer, _Twin(optimizer)).step(has_closure)

    with _around_steps(before, lambda optimizer: twins[optimizer].note_differences()):
        training(run)
    return {name: size for twin in twins.values() for name, size in twin.changes(names).items()}


def share_that_survives_clipping(training: Training, sizes: Sizes, run: Run) -> Results:
    """For each weight, how much of a doubling of all the gradients reaches its optimizer.

    Each gradient is then scaled back to its usual size, so that the run keeps its course.
    """
    names = {parameter: name for name, parameter in leaves_of(run.model, None).items()}
    shares: Sizes = {}
    remaining = {name: iter(each) for name, each in sizes.items()}

    def before(optimizer: Optimizer, has_closure: bool) -> None:
        for name, gradient in () if has_closure else _gradients(optimizer, names):
            usual, size = next(remaining.get(name, iter(())), 0), float(gradient.norm())
            if usual and size:
                shares.setdefault(name, []).append(abs(size / usual - 1))
                gradient *= usual / size

    with _around_steps(before, lambda _: None):
        with_every_gradient_doubled(training, run)
    return {name: torch.tensor(fmean(each)) for name, each in shares.items()}


def _gradients(optimizer: Optimizer, names: Mapping[Tensor, str]) -> Iterator[tuple[str, Tensor]]:
    stepped = _parameters(optimizer)
    return ((names[p], p.grad) for p in stepped if p in names and p.grad is not None)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def _around_steps(
    before: Callable[[Optimizer, bool], None], after: Callable[[Optimizer], None]
) -> Iterator[None]:
    """Outermost ones only. Any deeper step is a twin's, a base class's or a wrapped optimizer's."""
    depth = 0

    def enter(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        nonlocal depth
        if (depth := depth + 1) == 1:
            before(optimizer, any(map(callable, [*args[1:], *kwargs.values()])))
            depth = 1  # A twin may have failed in its step.

    def leave(optimizer: Optimizer, *_: object) -> None:
        nonlocal depth
        if (depth := depth - 1) == 0:
            after(optimizer)

    with register_optimizer_step_pre_hook(enter), register_optimizer_step_post_hook(leave):
        yield


class _Twin:
    def __init__(self, original: Optimizer) -> None:
        self._original = original
        self._copy: Optimizer | None = None
        self._is_lost = False
        self._moved: dict[Tensor, Tensor] = {}

    def step(self, has_closure: bool) -> None:
        self._is_lost |= has_closure
        try:
            if not self._is_lost:
                self._step()
        except Exception:  # an optimizer that a copy cannot stand in for
            self._is_lost = True

    @torch.no_grad()
    def _step(self) -> None:
        copy = self._copy = self._copy or copy_with(self._original, torch.clone)
        for group, copied in zip(self._original.param_groups, copy.param_groups, strict=True):
            copied.update(group, params=copied["params"])
        for parameter, own in self._pairs():
            own.copy_(parameter)
            own.grad = None if parameter.grad is None else 2 * parameter.grad
        # Without its hooks, which would take the copy's parameters for the user's.
        inspect.unwrap(type(copy).step)(copy)

    @torch.no_grad()
    def note_differences(self) -> None:
        for parameter, own in self._pairs():
            self._moved[parameter] = self._moved.get(parameter, 0) + (own - parameter)

    def changes(self, names: dict[Tensor, str]) -> Results:
        found = {}
        for parameter, own in self._pairs():
            assert self._copy
            if name := names.get(parameter):
                found[name] = self._moved[parameter].norm()
                states = state_of(self._copy, own)
                for key, state in state_of(self._original, parameter).items():
                    found[state_name(name, key)] = (states.get(key, state) - state).norm()
        return found

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        if self._is_lost or not self._copy:
            return []
        return list(zip(_parameters(self._original), _parameters(self._copy), strict=True))
