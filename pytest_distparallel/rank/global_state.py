"""The process-wide state that a test can change: how to read it, and how to put it back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_distparallel import devices
from pytest_distparallel.comms.device_calls import aimed_at
from pytest_distparallel.compat import private_python, private_torch
from pytest_distparallel.compat.originals import functools, os
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.integrations.frameworks import accelerate
from pytest_distparallel.rank import master_port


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
    yield Switch("accelerate's state", accelerate.state, accelerate.set_state)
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


_UNREADABLE = object()

# Switches by their name, and environment variables by theirs in bytes. None stands for unset.
State = dict[Any, Any]


def read_state(switches: Iterable[Switch]) -> State:
    state: State = private_python.variables()
    state.pop(b"PYTEST_CURRENT_TEST", None)
    for switch in switches:
        state[switch.name] = value_of(switch.read)
    return state


def changes_between(before: State, after: State) -> State:
    if before == after:
        return {}
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


class Baseline:
    """The state that the rank began with, as changed by what outlasts a test."""

    def __init__(self, switches: Sequence[Switch]) -> None:
        self._switches = switches
        self._initial = self.state = read_state(switches)
        self._kept: dict[object, State] = {}

    def keep(self, owner: object, changes: State) -> None:
        """Let these changes stay until their owner is dropped."""
        if changes:
            self._kept[owner] = changes
            self._update()

    def drop(self, owner: object) -> None:
        if self._kept.pop(owner, None):
            self._update()

    def _update(self) -> None:
        state = dict(self._initial)
        for changes in list(self._kept.values()):
            state.update(changes)
        self.state = state

    def restore(self) -> str | None:
        """Go back to it, or say what cannot be put back."""
        wanted = self.state
        differences = changes_between(read_state(self._switches), wanted)
        if not differences:
            return None
        for name, value in differences.items():
            if isinstance(name, bytes):
                private_python.set_variable(name, value)
        return write_switches([(switch, wanted[switch.name]) for switch in self._switches])


def write_switches(wanted: Sequence[tuple[Switch, object]]) -> str | None:
    """Give each its value, or say which cannot have it."""
    if all(value_of(switch.read) == value for switch, value in wanted):
        return None
    # Each is read again, since writing one can change another.
    for switch, value in wanted:
        if switch.write and value_of(switch.read) != value:
            value_of(switch.write, value)
    stuck = (switch.name for switch, value in wanted if value_of(switch.read) != value)
    return next((f"{name} cannot be put back" for name in stuck), None)


def value_of(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except Exception:
        # torch refuses some precision flags once the old and the new kind are mixed.
        return _UNREADABLE
