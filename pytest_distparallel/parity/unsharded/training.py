"""Training the unsharded model for some steps, with an optimizer or with the user's own loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_distparallel.compat.private_models import TorchDispatchMode
from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.names import (
    GRADIENT,
    GRADIENT_NORM,
    LOSS,
    at_step,
    is_moment,
    state_name,
)
from pytest_distparallel.parity.unsharded.programs import Results, Run, leaves_of, weights

MakeOptimizer = Callable[[Any], Optimizer]
MakeStep = Callable[[Any], Callable[[Any], Any]]
Train = Callable[[object], Results]


class Lost(Enum):
    """What a faulty resume leaves behind."""

    STATE = "its optimizer state"
    EVERYTHING = "its optimizer state and its schedule"


@dataclass(frozen=True)
class Training:
    """A program that gives each step's loss and gradient norm, then the weights and buffers,
    then what is left beside the weights: the optimizers' state and the last gradients.
    """

    batches: Sequence[object]
    optimizer: MakeOptimizer | None = None
    max_norm: float | None = None
    step: MakeStep | None = None
    interruption: tuple[int, Lost] | None = None
    """After which step something is lost."""

    def __call__(self, run: Run) -> Results:
        return {name: value for results in self.steps(run) for name, value in results.items()}

    def steps(self, run: Run) -> Iterator[Results]:
        """The results of one batch after another, and last those of the whole run."""
        stepped: list[Optimizer] = []
        train = self._start(run, stepped)
        for number, batch in enumerate(self.batches, 1):
            yield {at_step(name, number): value for name, value in train(batch).items()}
            if self.interruption == (number, Lost.STATE) and self.step:
                for optimizer in stepped:
                    optimizer.state.clear()
            elif self.interruption and self.interruption[0] == number:
                train = self._start(run, stepped)
        yield dict(reversed(weights(run.model).items())) | _left(run.model, stepped)

    def _start(self, run: Run, stepped: list[Optimizer]) -> Train:
        if self.step:
            return _with_own_step(run, self.step, stepped)
        assert self.optimizer
        return _with_optimizer(run, self.optimizer, self.max_norm, stepped)


def stepped_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer, parameter: Tensor) -> Results:
    """Without counters and other single numbers."""
    return {
        key: value.detach().to_dense()
        for key, value in optimizer.state.get(parameter, {}).items()
        if is_moment(key, value, parameter)
    }


def _left(model: nn.Module, stepped: Sequence[Optimizer]) -> Results:
    found: Results = {}
    for name, parameter in reversed(leaves_of(model, None).items()):
        for optimizer in dict.fromkeys(stepped):
            found |= {state_name(name, k): v for k, v in state_of(optimizer, parameter).items()}
        if parameter.grad is not None:
            found[state_name(name, GRADIENT)] = parameter.grad.detach().to_dense()
    return found


def _with_optimizer(
    run: Run, make_optimizer: MakeOptimizer, max_norm: float | None, stepped: list[Optimizer]
) -> Train:
    optimizer = make_optimizer(run.model)
    if not isinstance(optimizer, Optimizer) or _strangers(run.model, optimizer):
        raise CannotCompare(
            "optimizer must build a new optimizer for the model it is given, "
            "as in lambda model: torch.optim.SGD(model.parameters(), lr=0.1)"
        )
    stepped.append(optimizer)

    def train(batch: object) -> Results:
        run.model.zero_grad()
        loss, norm = run.backward(batch), run.gradient_norm()
        if max_norm is not None:
            nn.utils.clip_grads_with_norm_(run.model.parameters(), max_norm, norm)
        optimizer.step()
        return {LOSS: loss, GRADIENT_NORM: norm}

    return train


def _with_own_step(run: Run, make_step: MakeStep, stepped: list[Optimizer]) -> Train:
    run.keeps_updates = True
    with _Allocations() as made:
        step = make_step(run.model)
    if not callable(step):
        raise CannotCompare(
            f"step(model) returned {type(step).__name__}: it must build the optimizers, and "
            "return the function that trains on one batch"
        )

    def computed(closure: Callable[[], object]) -> object:
        with run.computing():
            return closure()

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # Master weights are made by step(model). Any other stranger is the user's own.
        if any(p.data_ptr() not in made.addresses for p in _strangers(run.model, optimizer)):
            raise CannotCompare(
                "step(model) steps an optimizer over tensors from outside the model it is given: "
                "build the optimizers inside it, and make every trained tensor a parameter"
            )
        stepped.append(optimizer)
        run.swap_out()
        closures = tuple(partial(computed, a) if callable(a) else a for a in args[1:])
        named = {key: partial(computed, a) if callable(a) else a for key, a in kwargs.items()}
        return (args[0], *closures), named

    def train(batch: object) -> Results:
        with (
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(lambda *_: run.swap_in()),
            run.computing(),
        ):
            returned = step(run.batch(batch))
        results = {}
        values = returned if isinstance(returned, tuple) else (returned,)
        for name, value in zip((LOSS, GRADIENT_NORM), values, strict=False):
            if isinstance(value, float):
                # It has been rounded like a tensor of the model's, and gets the same allowance.
                is_double = all(p.dtype == torch.float64 for p in run.model.parameters())
                value = torch.tensor(value, dtype=torch.float64 if is_double else torch.float32)
            if isinstance(value, Tensor) and value.numel() == 1:
                results[name] = value.detach().reshape(()).clone()
        return results

    return train


def _strangers(model: nn.Module, optimizer: Optimizer) -> list[Tensor]:
    own = set(map(id, model.parameters()))
    return [parameter for parameter in stepped_by(optimizer) if id(parameter) not in own]


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.layout == torch.strided:
            self.addresses.add(result.data_ptr())
        return result
