"""A rank's parameters however they are wrapped, and what training has left beside them."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_distparallel.compat import private_models
from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.names import join, parameters_of, walk
from pytest_distparallel.parity.sharded.layout import Axis, Flattened


@dataclass(frozen=True)
class Held:
    """What this rank has of one parameter."""

    value: Tensor
    trained: Tensor
    """What has the gradient and the optimizer's state. Only under FSDP1 is it not `value`."""
    flat: private_models.FlatShard | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Undone before any that is declared."""
        flat = self.flat
        return (Axis(flat.ranks, Flattened(flat.shape)),) if flat and flat.summoned is None else ()

    def own_part(self, tensor: Tensor) -> Tensor:
        """Of a tensor that is laid out like `trained`."""
        return tensor.flatten()[self.flat.span] if self.flat and self.axes else tensor

    def gradient(self) -> Tensor | None:
        # Megatron-style trainers accumulate into main_grad and leave grad empty or stale.
        gradient = getattr(self.trained, "main_grad", None)
        gradient = self.trained.grad if gradient is None else gradient
        if self.flat and not self.value.numel():
            return self.value if gradient is None else self.value.to(gradient.dtype)
        return None if gradient is None else self.own_part(gradient)


def held_in(model: nn.Module) -> Iterator[tuple[str, Held]]:
    """By name, as if there were no wrappers."""
    paths = {module: path for path, module in walk(model)}
    flattened = set()
    for flat in private_models.flat_shards(model):
        flattened.add(name := join(paths[flat.module], flat.name))
        if flat.summoned is None:
            yield name, Held(flat.value, flat.trained, flat)
        else:
            yield name, Held(flat.summoned, flat.summoned, flat)
    for name, parameter in parameters_of(model):
        if not (name in flattened or private_models.is_flattened(parameter)):
            yield name, Held(parameter, parameter)


def refuse_hidden_gradients(parameters: Collection[Held]) -> None:
    summoned = [held for held in parameters if held.flat and not held.axes]
    fits = [g.shape == held.value.shape for held in summoned if (g := held.gradient()) is not None]
    if summoned and not (fits and all(fits)):
        raise CannotCompare(
            "inside summon_full_params the parameters have no whole gradients: "
            "make the check outside it"
        )


def optimizer_states(parameters: Collection[Tensor]) -> dict[int, Mapping[str, Any]]:
    """By each parameter's id, its state in the live optimizer that has stepped it most often."""
    wanted = set(map(id, parameters))
    # Not isinstance(), which would wake every lazy proxy in the process.
    optimizers = WeakSet(each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    if _states_in(optimizers, wanted):
        gc.collect()  # Or a dropped optimizer would be found or not by luck.
    latest = {}
    for key, states in _states_in(optimizers, wanted).items():
        steps = [float(state.get("step", 0)) for state in states]
        # Two that have counted as many steps are a checkpoint's copies of one another.
        if max(steps) or len(steps) == 1:
            latest[key] = states[steps.index(max(steps))]
    return latest


def _states_in(
    optimizers: Iterable[Optimizer], wanted: Collection[int]
) -> dict[int, list[Mapping[str, Any]]]:
    found: dict[int, dict[int, Mapping[str, Any]]] = {}
    for optimizer in optimizers:
        for parameter, state in vars(optimizer).get("state", {}).items():
            if id(parameter) in wanted and isinstance(state, Mapping) and state:
                found.setdefault(id(parameter), {})[id(state)] = state
    return {key: list(states.values()) for key, states in found.items()}
