"""The process-wide state that a test can change: how to read it, and how to put it back."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy.random

from pytest_distparallel import devices
from pytest_distparallel.comms.device_calls import aimed_at
from pytest_distparallel.compat import of_accelerate, private_torch
from pytest_distparallel.compat.originals import copy_of, ctypes, functools, os
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.rank import master_port, seeds

# 624 words and a position.
_MERSENNE_STATE_BYTES = 625 * 4


@dataclass(frozen=True)
class Switch:
    """One that cannot be written is put back by replacing the ranks."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None


def all_switches(device: torch.device) -> Iterator[Switch]:
    # First, because a default device or a leftover mode affects the tensors that others make.
    yield Switch("the default device", private_torch.default_device, torch.set_default_device)
    yield Switch("a torch mode or mesh context", private_torch.entered_modes)
    yield Switch("inference mode", torch.is_inference_mode_enabled)
    yield Switch("the default dtype", torch.get_default_dtype, torch.set_default_dtype)
    yield Switch("grad mode", torch.is_grad_enabled, torch.set_grad_enabled)
    yield Switch("anomaly detection", torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield Switch("the thread count", torch.get_num_threads, torch.set_num_threads)
    yield Switch(
        "determinism", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    )
    yield Switch(
        "matmul precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    )
    yield Switch("the distributed debug level", dist.get_debug_level, dist.set_debug_level)
    yield Switch("print options", private_torch.print_options().copy, _set_print_options)
    for kind in filter(torch.amp.is_autocast_available, {"cpu", device.type}):
        yield Switch(f"autocast on {kind}", functools.partial(torch.is_autocast_enabled, kind))
    yield from _accelerator_switches(device)
    yield from _backend_switches()
    yield Switch("accelerate's state", of_accelerate.state, of_accelerate.set_state)
    yield Switch("the working directory", os.getcwd, os.chdir)
    yield Switch("a store on MASTER_PORT", master_port.is_served)
    # Every init_process_group wraps it once more.
    yield _attribute("the exception hook", sys, "excepthook")


def _set_print_options(options: dict[str, Any]) -> None:
    private_torch.print_options().clear()
    private_torch.print_options().update(options)


def _attribute(name: str, owner: object, attribute: str) -> Switch:
    return Switch(
        name,
        functools.partial(getattr, owner, attribute),
        functools.partial(setattr, owner, attribute),
    )


def _accelerator_switches(device: torch.device) -> Iterator[Switch]:
    module = torch.get_device_module(device)
    if device.type == "cpu":
        return
    if hasattr(module, "current_device") and hasattr(module, "set_device"):
        yield Switch("the current device", module.current_device, module.set_device)
    if hasattr(module, "current_stream"):
        write = getattr(module, "set_stream", torch.accelerator.set_stream)
        yield Switch("the current stream", aimed_at(device, "current_stream"), write)


def _backend_switches() -> Iterator[Switch]:
    for flag in devices.BACKEND_FLAGS:
        *path, attribute = flag.split(".")
        try:
            owner = functools.reduce(getattr, path, torch.backends)
            getattr(owner, attribute)
        except (AttributeError, RuntimeError):
            continue  # Not in this version of torch.
        yield _attribute(f"torch.backends.{flag}", owner, attribute)
    for kernel, read, write in devices.attention_kernels():
        yield Switch(f"{kernel} attention", read, write)


def random_switches(device: torch.device) -> dict[str, Switch]:
    numpy_random = copy_of(numpy.random, "mtrand")

    def generator(name: str, read: Callable[[], Any], write: Callable[[Any], None]) -> Switch:
        return Switch(
            name,
            lambda: read().numpy().tobytes(),
            lambda state: write(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )

    @functools.lru_cache(maxsize=1)
    def numpy_state_for(_memory: bytes) -> tuple[Any, ...]:
        state: Any = numpy_random.get_state()
        return state[0], state[1].tobytes(), *state[2:]

    def read_numpy() -> tuple[Any, ...]:
        # get_state() takes longer than all the other switches together, so look for a change first.
        source: Any = numpy_random.mtrand.get_bit_generator()
        is_default = isinstance(source, numpy_random.MT19937)
        size = _MERSENNE_STATE_BYTES if is_default else 0
        return numpy_state_for(ctypes.string_at(source.ctypes.state_address, size))

    def write_numpy(state: tuple[Any, ...]) -> None:
        kind, keys, position, has_gauss, gauss = state
        words = numpy.ndarray(len(keys) // 4, numpy.uint32, keys)
        numpy_random.set_state((kind, words, position, has_gauss, gauss))

    switches = {
        seeds.PYTHON: Switch("Python's random state", random.getstate, random.setstate),
        seeds.NUMPY: Switch("numpy's random state", read_numpy, write_numpy),
        seeds.TORCH: generator("torch's random state", torch.get_rng_state, torch.set_rng_state),
    }
    if hasattr(module := torch.get_device_module(device), "set_rng_state"):
        read = aimed_at(device, "get_rng_state")
        switches[seeds.DEVICE] = generator("the device's random state", read, module.set_rng_state)
    return switches
