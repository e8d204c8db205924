"""Observes a stage from outside: the order of its passes, and which activations are alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from pytest_distparallel.suites.gpt.model import MLP


class Activations:
    """Watches the hidden layer of each MLP, which nothing but backward has a reason to keep."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._storages: list[weakref.ref[Any]] = []
        self.most_alive = 0
        mlps = [inner for module in modules for inner in module.modules() if isinstance(inner, MLP)]
        self._hooks = [mlp.up.register_forward_hook(self._record) for mlp in mlps]

    def ignore_new_ones(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def alive(self) -> int:
        return sum(storage() is not None for storage in self._storages)

    def _record(self, module: nn.Module, args: object, output: Tensor) -> None:
        self._storages.append(weakref.ref(output.untyped_storage()))
        self.most_alive = max(self.most_alive, self.alive)


def watch_outputs(module: nn.Module) -> list[weakref.ref[Any]]:
    """A list that gains a weak reference to the memory of each output of `module`."""
    storages: list[weakref.ref[Any]] = []
    module.register_forward_hook(
        lambda module, args, output: storages.append(weakref.ref(output.untyped_storage()))
    )
    return storages


def record_passes(module: nn.Module) -> list[str]:
    """A list that gains "F" at each forward pass of `module`, and "B" at each backward pass."""
    passes: list[str] = []

    def forward(module: nn.Module, args: object, output: Tensor) -> None:
        passes.append("F")
        output.register_hook(lambda gradient: passes.append("B"))

    module.register_forward_hook(forward)
    return passes
