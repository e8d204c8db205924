"""How far each result of training would move, were its gradients doubled.

A twin takes each step beside the reference, and is given twice the reference's gradients. Training
on its own would mislead, as one weight that moves changes the gradients of all the others.

Where the loop may clip, or an optimizer cannot be copied, the whole loop has such a twin.
"""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_distparallel.parity.measures import distance
from pytest_distparallel.parity.names import state_name
from pytest_distparallel.parity.unsharded.programs import Results, Run, leaves_of
from pytest_distparallel.parity.unsharded.training import Training, state_of, stepped_by
from pytest_distparallel.parity.values import copy_with


def change_before_clipping(training: Training, run: Run) -> Results:
    """If every gradient is doubled as it arises, as by a sum for an average. Serves any loop."""
    twin = replace(run, model=copy_with(run.model, torch.clone))
    given: dict[Tensor, deque[Tensor]] = defaultdict(deque)

    def note(parameter: Tensor, gradient: Tensor) -> None:
        given[parameter].append(2 * gradient)

    def substitute(parameter: Tensor, own: Tensor) -> Tensor:
        return given[parameter].popleft() if given[parameter] else 2 * own

    for parameter, copy in zip(run.model.parameters(), twin.model.parameters(), strict=True):
        if parameter.requires_grad:
            parameter.register_hook(partial(note, parameter))
            copy.register_hook(partial(substitute, parameter))
    changes: dict[str, float] = {}
    for ours, theirs in zip(training.steps(run), training.steps(twin), strict=True):
        given.clear()
        changes |= {name: distance(theirs[name], ours[name]) for name in ours if name in theirs}
    return {name: torch.tensor(change) for name, change in changes.items()}


def change_after_clipping(training: Training, run: Run) -> Results:
    """If a weight's own gradient alone is doubled, where an optimizer steps that very weight."""
    twins: dict[Optimizer, _Twin] = {}
    depth = 0

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        nonlocal depth
        # Any deeper step is a twin's, a base class's or a wrapped optimizer's.
        if (depth := depth + 1) == 1:
            has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
            twins.setdefault(optimizer, _Twin(optimizer)).step(has_closure)
            depth = 1  # The twin may have failed in its step.

    def after(optimizer: Optimizer, *_: object) -> None:
        nonlocal depth
        if (depth := depth - 1) == 0:
            twins[optimizer].note_differences()

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        training(run)
    names = {parameter: name for name, parameter in leaves_of(run.model, None).items()}
    return {name: size for twin in twins.values() for name, size in twin.changes(names).items()}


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
        return list(zip(stepped_by(self._original), stepped_by(self._copy), strict=True))
