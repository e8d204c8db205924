"""Running programs on copies of the unsharded model, leaving no trace in the process."""

from __future__ import annotations

import random
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from pytest_distparallel.compat.private_models import unwatched
from pytest_distparallel.parity.conclusion import CannotCompare, describe_error, some
from pytest_distparallel.parity.measures import CPU, exact
from pytest_distparallel.parity.names import parameters_of
from pytest_distparallel.parity.unsharded.choices import Choices
from pytest_distparallel.parity.unsharded.modes import (
    InFloat64,
    Rounding,
    Watching,
    plain_higher_order_operators,
)
from pytest_distparallel.parity.unsharded.programs import Program, Results, Run, weights
from pytest_distparallel.parity.values import copy_with, inputs_in


@dataclass(frozen=True)
class Outcome:
    results: Results
    choices: Choices
    coarsest: torch.dtype
    work: int
    """A measure of the run's cost that does not depend on the machine or its load."""
    longest_softmax: int
    texts: dict[str, str | None]
    drawers: dict[str, nn.Module | None] = field(default_factory=dict)


class Unsharded:
    """Keeps a copy of the model and the batch, and runs programs on copies of those."""

    def __init__(
        self,
        model: nn.Module,
        batch: object,
        loss_fn: Callable[[Any, Any], Any],
        compute_dtype: torch.dtype | None,
        truth: nn.Module | None,
    ) -> None:
        self._loss_fn, self._compute_dtype = loss_fn, compute_dtype
        self.guard([model])
        self.device = device_of([*model.parameters(), *model.buffers()], batch)
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = _autocast_dtype(self.device)
        with torch.inference_mode(False):
            self.model = copy_with(model, torch.clone)
            self.batch = copy_with(batch, torch.clone)
            self.truth = None if truth is None else _with_weights_of(self.model, truth)

    def guard(self, models: Iterable[nn.Module]) -> None:
        """Refuse runs that touch these models of the user's. Sharding frees parameters and their
        ids are reused, so each check names its models anew.
        """
        # Not weak references, which stop torch from swapping a parameter's contents.
        self._originals = {id(parameter) for model in models for parameter in model.parameters()}

    def in_own_precision(
        self,
        program: Program,
        held: Choices,
        nudges: torch.Generator | None = None,
        loss_scale: float = 1.0,
    ) -> Outcome:
        """On the device. With `nudges`, some weights and inputs move to the next number."""

        def cast(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(cast, value))
            if type(value) is dict:
                return {key: cast(item) for key, item in value.items()}
            lowered = self._compute_dtype and torch.is_tensor(value) and value.is_floating_point()
            return value.to(self._compute_dtype) if lowered else value

        with self._isolated():
            model = copy_with(self.model, torch.clone)
            if self._compute_dtype:
                model.register_forward_pre_hook(lambda _, *given: cast(given), with_kwargs=True)
            run = Run(
                model,
                self._loss_fn,
                self.batch,
                lambda tensor: _nudged(tensor.clone(), nudges),
                lambda tensor: _nudged(cast(tensor), nudges),
                loss_scale,
            )
            mode = Watching(model, self._originals, held)
            try:
                with _autocasting(self.device, self._autocast), mode:
                    results = program(run)
            except CannotCompare:
                raise
            except Exception as error:
                raise CannotCompare(
                    "the unsharded model must run as it is, and then in float64 on CPU, but it "
                    f"raised {describe_error(error)}"
                ) from error
        return Outcome(
            results, mode.chooser.made, mode.coarsest, mode.work, mode.longest_softmax, run.texts
        )

    def in_float64(
        self,
        program: Program,
        held: Choices,
        rounding: Rounding | None = None,
        *,
        other_draws: bool = False,
    ) -> Outcome:
        """On CPU. `rounding` is applied to the weights and to every result."""

        def copy_exactly(tensor: Tensor) -> Tensor:
            converted = exact(tensor)
            return converted.clone() if converted is tensor else converted

        with self._isolated():
            if other_draws:
                torch.default_generator.manual_seed(int(torch.randint(2**62, (), device=CPU)))
            model = copy_with(self.model if self.truth is None else self.truth, copy_exactly)
            run = Run(model, self._loss_fn, self.batch, copy_exactly, exact)
            for parameter in model.parameters():
                if rounding and parameter.dtype == torch.float64:
                    rounding(parameter.data)
            mode = InFloat64(model, self._originals, held, rounding)
            try:
                with mode:
                    results = {name: exact(tensor) for name, tensor in program(run).items()}
            except CannotCompare:
                raise
            except Exception as error:
                raise CannotCompare(self._float64_failure(mode, error)) from error
        return Outcome(
            results,
            mode.chooser.made,
            torch.float64,
            mode.work,
            mode.longest_softmax,
            run.texts,
            mode.drawers,
        )

    def _float64_failure(self, mode: InFloat64, error: Exception) -> str:
        if mode.failure and str(mode.failure[0]) in str(error):
            culprit = mode.failure[1]
        else:
            culprit = mode.locate(reversed(list(traceback.walk_tb(error.__traceback__))))
        remedy = (
            "Give Reference truth=, a model with the same parameters that uses ordinary operators"
            if self.truth is None
            else "Use ordinary operators there in the model given as truth="
        )
        return (
            f"{culprit} cannot run in float64 on CPU. {remedy}. It raised {describe_error(error)}"
        )

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """One rank alone runs the reference, so its random streams and compiler must not know."""
        with ExitStack() as stack:
            stack.enter_context(drawing_apart(self.device))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            # Dynamo would give up for good on each function that it met under a dispatch mode.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(plain_higher_order_operators())
            yield


def device_of(tensors: Iterable[Tensor], batch: object) -> torch.device:
    inputs = (tensor for _, tensor in inputs_in(batch))
    return next((t.device for t in chain(tensors, inputs) if t.device != CPU), CPU)


@contextmanager
def drawing_apart(device: torch.device) -> Iterator[None]:
    """Puts the random streams back as they were."""
    accelerators = [] if device == CPU else [device]
    device_type = {"device_type": device.type} if accelerators else {}
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(torch.random.fork_rng(accelerators, **device_type))
        yield


def _with_weights_of(model: nn.Module, truth: nn.Module) -> nn.Module:
    """A copy of `truth` that shares the values of `model`, and its mode."""
    ours, theirs = ({n: p.shape for n, p in parameters_of(m)} for m in (model, truth))
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise CannotCompare(
            "truth= must have the model's parameters, by name and shape, but they differ in "
            + some(differing)
        )
    copy, values = copy_with(truth, torch.clone), weights(model)
    trainable = {name: p.requires_grad for name, p in parameters_of(model)}
    for name, parameter in parameters_of(copy):
        parameter.requires_grad_(trainable[name])
    for name, tensor in chain(parameters_of(copy), copy.named_buffers()):
        if name in values and values[name].shape == tensor.shape:
            tensor.data = values[name].to(tensor.device)
    return copy if copy.training == model.training else copy.train(model.training)


def _nudged(tensor: Tensor, generator: torch.Generator | None) -> Tensor:
    """With about a quarter of the elements moved by one unit in the last place."""
    if generator is None or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    with unwatched():  # these comparisons are not among the model's choices
        values, draws = tensor.cpu(), torch.rand(tensor.shape, generator=generator, device=CPU)
        steps = (draws < 1 / 8).to(torch.int8) * 2 - (draws < 1 / 4).to(torch.int8)
        # Whole numbers are often labels, masks or counts, which must stay exact.
        steps *= values != values.round()
        bits = values.view(getattr(torch, f"int{8 * values.itemsize}"))
        return (bits + steps).view(values.dtype).to(tensor.device)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    return torch.get_autocast_dtype(device.type) if enabled else None


@contextmanager
def _autocasting(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """As when the reference was made, whatever surrounds the check."""
    if dtype is None and _autocast_dtype(device) is None:
        yield
        return
    with torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False):
        yield
