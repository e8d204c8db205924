"""Training the unsharded model with doubled gradients, to learn which results would show that."""

from __future__ import annotations

import inspect
from collections.abc import Callable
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

Probe = Callable[[Training, Run], Results]


def with_every_gradient_doubled(training: Training, run: Run) -> Results:
    """As a sum for an average would double them: before any clipping."""
    for parameter in run.model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: 2 * gradient)
    return training(run)


def change_if_own_gradient_is_doubled(training: Training, run: Run) -> Results:
    """How far each weight and each state would move, where an optimizer steps that very weight.

    Each optimizer has a twin that takes the same steps with doubled gradients. Training with them
    instead would mislead, as one weight that moves changes the gradients of all the others.
    """
    twins: dict[Optimizer, _Twin] = {}
    under_way: list[Optimizer] = []

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        under_way.append(optimizer)
        # Any deeper step is a twin's, or that of a base class or of a wrapped optimizer.
        if len(under_way) == 1:
            if optimizer not in twins:
                twins[optimizer] = _Twin(optimizer)
            twins[optimizer].step(has_closure=any(map(callable, [*args[1:], *kwargs.values()])))
            del under_way[1:]

    def after(optimizer: Optimizer, *_: object) -> None:
        if len(under_way) == 1:
            twins[optimizer].note_differences()
        under_way.pop()

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        training(run)
    names = {parameter: name for name, parameter in leaves_of(run.model, None).items()}
    changes: Results = {}
    for twin in twins.values():
        changes |= twin.changes(names)
    return changes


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
        ours, theirs = (
            [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for optimizer in (self._original, self._copy)
        )
        return list(zip(ours, theirs, strict=True))
