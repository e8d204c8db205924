"""Has accelerate, and so transformers' Trainer, join the world, and reads the result."""

from __future__ import annotations

from dataclasses import replace
from types import ModuleType
from typing import Any

from pytest_distparallel.compat.interception import once_imported
from pytest_distparallel.compat.originals import functools, os, sys
from pytest_distparallel.compat.private_python import namespace_of
from pytest_distparallel.compat.private_torch import hide_from_compiler
from pytest_distparallel.integrations.frameworks.mismatch import ACCELERATE, USE_CPU, Setup
from pytest_distparallel.integrations.frameworks.observer import (
    OBSERVER,
    PATCH,
    SETUP,
    before_use,
    check_record,
    record,
    restored,
)

_TRUE = ("1", "y", "yes", "t", "true", "on")
# An Accelerator that is given one of these plugins sets its variable.
_PLUGINS = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
# What answers for the world without passing through a constructor, a launch or a training loop.
_ACCELERATE_READS = ("num_processes", "process_index", "local_process_index", "device")


def _as_property(name: str) -> property:
    """An attribute that stays in the instance's dictionary."""

    def read(owner: Any) -> Any:
        if name not in owner.__dict__:
            raise AttributeError(name)
        return owner.__dict__[name]

    return property(
        read,
        lambda owner, value: owner.__dict__.update({name: value}),
        lambda owner: owner.__dict__.pop(name),
    )


def _use_cpu() -> bool | None:
    value = os.environ.get(USE_CPU)
    return None if value is None else value.lower() in _TRUE


def _read_accelerate(state: dict[str, Any], cpu: bool, is_inherited: bool = False) -> Setup:
    # On an accelerator, "not the CPU" asks for nothing but the default.
    opts_out = OBSERVER.cpu_ranks is not None and _use_cpu() is False
    return Setup(
        ACCELERATE,
        state["num_processes"],
        state["device"].type,
        state["device"].index,
        chose_one_process=opts_out,
        chose_device=opts_out or cpu or "ACCELERATE_TORCH_DEVICE" in os.environ,
        is_inherited=is_inherited,
    )


def _dropped_plugin() -> str | None:
    whole = sys.modules["accelerate.state"].AcceleratorState._shared_state
    if not whole or whole["distributed_type"].value in _PLUGINS:
        return None
    given = (key for key in _PLUGINS if os.environ.get(f"ACCELERATE_USE_{key}") == "true")
    return _PLUGINS.get(next(given, ""))


def _check_accelerate(state: Any) -> None:
    __tracebackhide__ = True
    if recorded := state.__dict__.get(SETUP):
        OBSERVER.check(lambda: replace(restored(recorded), dropped_plugin=_dropped_plugin()))


@functools.cache
def _watch_accelerate_reads(partial_state: Any) -> None:
    # No check of plugins here: an AcceleratorState reads these before it has applied its own.
    for cls in partial_state, sys.modules["accelerate.state"].AcceleratorState:
        for name in _ACCELERATE_READS:
            PATCH.set(cls, name, _as_property(name))
        before_use(cls, _ACCELERATE_READS, lambda state: check_record(state.__dict__))


def _watch_partial_state(cls: Any) -> None:
    """accelerate makes one for nearly every call, so this also sees each use of an old state."""
    initialise = cls.__init__

    @functools.wraps(initialise)
    def joining(state: Any, cpu: bool = False, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        is_new = not getattr(cls, "_shared_state", True)
        # Only an Accelerator heeds the variable, and it takes over any state that it finds.
        cpu = cpu or (is_new and bool(_use_cpu()))
        initialise(state, cpu, *arguments, **keywords)
        if is_new:
            record(vars(state), lambda: _read_accelerate(vars(state), cpu))
            if not OBSERVER.is_checking:
                _watch_accelerate_reads(cls)
        _check_accelerate(state)

    PATCH.set(cls, "__init__", joining)


def _watch_accelerator_state(cls: Any) -> None:
    """It starts as a copy of the partial state."""
    initialise = cls.__init__

    @functools.wraps(initialise)
    def checked(state: Any, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        initialise(state, *arguments, **keywords)
        _check_accelerate(state)

    PATCH.set(cls, "__init__", checked)


def _take_over_accelerate() -> None:
    """The process of which this one is a fork may have set it up."""
    partial_state = namespace_of(sys.modules.get("accelerate.state")).get("PartialState")
    if partial_state is None or not getattr(partial_state, "_shared_state", None):
        return
    whole = sys.modules["accelerate.state"].AcceleratorState._shared_state
    for state in filter(None, (partial_state._shared_state, whole)):
        record(state, functools.partial(_read_accelerate, state, state.get("_cpu", False), True))
    _watch_accelerate_reads(partial_state)


def _patch_accelerate(module: ModuleType) -> None:
    if cls := namespace_of(module).get("PartialState"):
        _watch_partial_state(cls)
    if cls := namespace_of(module).get("AcceleratorState"):
        _watch_accelerator_state(cls)


def watch_accelerate() -> None:
    hide_from_compiler(_patch_accelerate)
    once_imported("accelerate.state", _patch_accelerate)
    _take_over_accelerate()


_SINGLETONS = ("PartialState", "AcceleratorState", "GradientState")


def _shared() -> dict[str, dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    return {name: getattr(module, name)._shared_state for name in _SINGLETONS} if module else {}


def state() -> dict[str, dict[str, Any]]:
    """Empty until an Accelerator is made, whether or not accelerate has been imported."""
    return {name: dict(shared) for name, shared in _shared().items() if shared}


def set_state(wanted: dict[str, dict[str, Any]]) -> None:
    for name, shared in _shared().items():
        shared.clear()
        shared.update(wanted.get(name, {}))
