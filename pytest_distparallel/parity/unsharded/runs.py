"""The unsharded model: its float64 results, and how far its own precision strays from them."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from pytest_distparallel.outcomes import WrongResult
from pytest_distparallel.parity.conclusion import CannotCompare, Row, describe_error, some, table
from pytest_distparallel.parity.nests import copy_with, tensors_in
from pytest_distparallel.parity.tolerance import allowed_error, distance, magnitude
from pytest_distparallel.parity.unsharded import programs
from pytest_distparallel.parity.unsharded.precision import (
    CPU,
    CoarsestDtype,
    InFloat64,
    epsilon,
    exact,
    rounding_to,
)
from pytest_distparallel.parity.unsharded.programs import Program, Results, Run

PERTURBED_RUNS = 8
KERNEL_FACTOR = 8
# What a sound float32 kernel may lose: long sums on CPU, and TF32 on accelerators.
CPU_COARSENESS, ACCELERATOR_COARSENESS = 2**-17, 2**-10


@dataclass
class Baseline:
    """The float64 results of a program, and the largest error of the runs in normal precision."""

    truth: Results
    dtypes: dict[str, torch.dtype]
    noise: dict[str, float]
    coarsest: torch.dtype = torch.float64
    perturbed: Iterator[Results] = field(default_factory=lambda: iter(()))
    sizes: dict[str, float] = field(default_factory=dict)
    """What the floor of the tolerance is relative to, where that is not the tensor's norm."""

    def allowed(self, name: str, given: torch.dtype = torch.float64) -> float:
        """A result `given` in a coarser dtype gets its rounding, if the model computes in it."""
        truth, dtype = self.truth[name], self.dtypes[name]
        if 0 < epsilon(dtype) < epsilon(given) <= epsilon(self.coarsest):
            dtype = given
        size = self.sizes[name] if name in self.sizes else magnitude(truth)
        return allowed_error(self.noise[name], size, truth.numel(), dtype)

    def refine(self) -> bool:
        """Take one more sample of the noise. False when there are no more to take."""
        if (results := next(self.perturbed, None)) is None:
            return False
        for name in self.truth.keys() & results.keys():
            if math.isfinite(error := distance(results[name], self.truth[name])):
                self.noise[name] = max(self.noise[name], error)
        return True


class Unsharded:
    """Keeps a copy of the model and the batch, and runs programs on copies of those."""

    def __init__(
        self,
        model: nn.Module,
        batch: object,
        loss_fn: Callable[[Any, Any], Any],
        compute_dtype: torch.dtype | None,
    ) -> None:
        self._loss_fn, self._compute_dtype = loss_fn, compute_dtype
        self._originals = set(map(id, model.parameters()))
        inputs = (tensor for _, tensor in tensors_in(batch, ""))
        devices = (t.device for t in chain(model.parameters(), model.buffers(), inputs))
        self.device = next((device for device in devices if device != CPU), CPU)
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = _autocast_dtype(self.device)
        with torch.inference_mode(False):
            self.model = copy_with(model, torch.clone)
            self.batch = copy_with(batch, torch.clone)
        # Now, since sharding may patch the classes or the globals that the model uses.
        self.first_step = self._baseline(programs.step)
        self._check_kernels(self.first_step)
        self._originals.clear()  # sharding frees them, and then their ids are reused

    def baseline(self, program: Program) -> Baseline:
        if self._has_changed():
            raise CannotCompare(
                "the reference no longer computes what it did when it was made: sharding changed "
                "a class or a global that it uses. Undo that before this check"
            )
        return self._baseline(program)

    def _baseline(self, program: Program) -> Baseline:
        with self._own_state():
            before = torch.get_rng_state()
            truth = self._run_in_float64(program)
            if not torch.equal(before, torch.get_rng_state()):
                self._refuse_if_random(truth, self._run_in_float64(program))
            with CoarsestDtype() as coarsest:
                own = self._run(program)
        if not truth:
            raise CannotCompare("loss_fn returned no tensor: return the loss or the outputs")
        for name in own.keys() - truth.keys():  # an expert that only rounding gave a token
            truth[name] = torch.zeros_like(exact(own[name]))
        for name in truth.keys() - own.keys():
            own[name] = torch.zeros_like(truth[name])
        return Baseline(
            truth,
            {name: own[name].dtype for name in truth},
            {name: distance(own[name], truth[name]) for name in truth},
            coarsest.dtype,
            self._perturbed_runs(program),
        )

    def _perturbed_runs(self, program: Program) -> Iterator[Results]:
        # A copy that now shares the sharded model's bug would report the bug as noise.
        for seed in range(0 if self._has_changed() else PERTURBED_RUNS):
            with self._own_state():
                results = self._run(program, torch.Generator().manual_seed(seed))
            yield results

    def _has_changed(self) -> bool:
        first = self.first_step
        try:
            with self._own_state():
                again = self._run(programs.step)
        except CannotCompare:
            return True
        # Kernels need not be deterministic, and a few numbers say little about their noise.
        return any(
            distance(again[name], truth) > first.allowed(name) * (1 if truth.numel() > 7 else 10)
            for name, truth in first.truth.items()
            if name in again
        )

    def _run_in_float64(
        self, program: Program, rounding: Callable[[Tensor], Tensor] | None = None
    ) -> Results:
        def copy_exactly(tensor: Tensor) -> Tensor:
            converted = exact(tensor)
            return converted.clone() if converted is tensor else converted

        model = copy_with(self.model, copy_exactly)
        run = Run(model, self._loss_fn, self.batch, copy_exactly, rounding or exact)
        with _explaining("in float64 on CPU"), InFloat64(self._originals, rounding):
            return {name: exact(tensor) for name, tensor in program(run).items()}

    def _run(self, program: Program, nudges: torch.Generator | None = None) -> Results:
        """In the model's own precision. With `nudges`, some inputs move to the next number."""

        def cast(tensor: Tensor) -> Tensor:
            lowered = self._compute_dtype and tensor.is_floating_point()
            return tensor.to(self._compute_dtype) if lowered else tensor

        def cast_arguments(module: nn.Module, args: Any, kwargs: Any) -> Any:
            def each(value: Any) -> Any:
                if type(value) in (list, tuple):
                    return type(value)(map(each, value))
                if type(value) is dict:
                    return {key: each(item) for key, item in value.items()}
                return cast(value) if isinstance(value, Tensor) else value

            return each(args), each(kwargs)

        model = copy_with(self.model, torch.clone)
        if self._compute_dtype:
            model.register_forward_pre_hook(cast_arguments, with_kwargs=True)
        run = Run(
            model,
            self._loss_fn,
            self.batch,
            lambda tensor: _nudged(tensor.clone(), nudges),
            lambda tensor: _nudged(cast(tensor), nudges),
        )
        with _explaining(f"on {self.device}"), _autocasting(self.device, self._autocast):
            return program(run)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """One rank alone runs the reference, so it must leave the random streams where they are."""
        accelerators = [] if self.device == CPU else [self.device]
        device_type = {"device_type": self.device.type} if accelerators else {}
        states = random.getstate(), numpy.random.get_state()
        try:
            with (
                torch.random.fork_rng(accelerators, **device_type),
                torch.inference_mode(False),
                torch.set_grad_enabled(self._grad_enabled),
            ):
                yield
        finally:
            random.setstate(states[0])
            numpy.random.set_state(states[1])

    def _refuse_if_random(self, first: Results, second: Results) -> None:
        def differs(name: str) -> bool:
            return distance(first[name], second[name]) > 1e-9 * magnitude(second[name])

        if first.keys() == second.keys() and not any(map(differs, first)):
            return
        dropouts = [
            name
            for name, module in self.model.named_modules()
            if "Dropout" in type(module).__name__ and module.training and getattr(module, "p", 0)
        ]
        raise CannotCompare(
            f"the model draws random numbers{f' (dropout in {some(dropouts)})' if dropouts else ''}"
            ", so no two runs of it agree: set dropout to 0 or call model.eval()"
        )

    def _check_kernels(self, baseline: Baseline) -> None:
        """A broken kernel would otherwise pass its own error off as rounding."""
        truth, noise = baseline.truth, baseline.noise
        if undefined := [name for name, tensor in truth.items() if tensor.isnan().any()]:
            raise CannotCompare(
                f"the unsharded model gives NaN even in float64 ({some(undefined)}): "
                "fix the model or the batch first"
            )
        coarseness = max(
            epsilon(baseline.coarsest),
            CPU_COARSENESS if self.device == CPU else ACCELERATOR_COARSENESS,
        )
        sizes = {name: magnitude(t) for name, t in truth.items() if epsilon(t.dtype)}
        slack = {name: KERNEL_FACTOR * coarseness * size for name, size in sizes.items()}
        # A gradient that cancels to zero is all rounding, so a trace of the largest is no sign.
        trace = max(slack.values(), default=0) / 100
        suspects = [name for name in sizes if noise[name] > slack[name] + trace]
        if not suspects:
            return
        # Some sound models magnify rounding enormously. Rounding float64 shows by how much.
        with self._own_state():
            rounded = self._run_in_float64(
                programs.step, rounding_to(baseline.coarsest, coarseness)
            )
        rows = []
        for name in suspects:
            predicted = distance(rounded.get(name, torch.zeros_like(truth[name])), truth[name])
            if math.isinf(noise[name]) and math.isinf(predicted):
                raise CannotCompare(
                    f"{name} overflows {baseline.coarsest} in the unsharded model too: "
                    "scale the loss or the inputs down"
                )
            if noise[name] > (bound := slack[name] + trace + KERNEL_FACTOR * predicted):
                size = sizes[name] or 1
                label = name.removeprefix(programs.RETURNED)
                rows.append(Row(label, frozenset({0}), "", noise[name] / size, bound / size))
        if rows:
            raise WrongResult(
                f"the unsharded model is itself wrong on {self.device} in {baseline.coarsest}, "
                f"first at {rows[0].name}: it is further from float64 than rounding explains. "
                f"Suspect a kernel, not the sharding.\n\n{table(rows)}"
            )


def _nudged(tensor: Tensor, generator: torch.Generator | None) -> Tensor:
    """With about a quarter of the elements moved by one unit in the last place."""
    if generator is None or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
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


@contextmanager
def _explaining(where: str) -> Iterator[None]:
    try:
        yield
    except CannotCompare:
        raise
    except Exception as error:
        raise CannotCompare(
            f"the unsharded model must run {where}, but it raised {describe_error(error)}"
        ) from error
