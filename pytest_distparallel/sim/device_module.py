"""`torch.sim`: what `torch.cuda` is to a GPU, for code that calls `torch.get_device_module()`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.accelerator import (
    current_stream,
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_stream,
    synchronize,
)

from pytest_distparallel.sim.extension import DEVICE_NAME, extension

__all__ = [
    "current_stream",
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_stream",
    "synchronize",
]

Where = torch.device | str | int | None

device_count = extension().device_count
current_device = extension().current_device
is_initialized = extension().is_initialized
init = extension().initialize


def _index(where: Where) -> int:
    if where is None or isinstance(where, int):
        return current_device() if where is None else where
    named = torch.device(where)
    if named.type != "sim":
        raise ValueError(f"Expected a sim device, but got: {named}")
    return _index(named.index)


def is_available() -> bool:
    return bool(device_count())


def get_device_name(device: Where = None) -> str:
    return DEVICE_NAME


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def set_device(device: Where) -> None:
    torch.accelerator.set_device_index(_index(device))


class device(torch.accelerator.device_index):
    def __init__(self, device: Where) -> None:
        super().__init__(_index(device))


class _MakesTorchsOwn(type):
    """Some of torch's methods refuse a subclass of its stream or event."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, getattr(torch, cls.__name__)) and instance.device.type == "sim"


class Stream(metaclass=_MakesTorchsOwn):
    def __new__(cls, device: Where = None, priority: int = 0) -> Any:
        return torch.Stream(torch.device("sim", _index(device)), priority=priority)


class Event(metaclass=_MakesTorchsOwn):
    def __new__(cls, enable_timing: bool = False, **options: bool) -> Any:
        return torch.Event("sim", enable_timing=enable_timing, **options)


def default_stream(device: Where = None) -> torch.Stream:
    model = current_stream(_index(device))
    return torch.Stream(stream_id=0, device_index=model.device_index, device_type=model.device_type)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else stream


def manual_seed(seed: int) -> None:
    extension().default_generator(current_device()).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        extension().default_generator(index).manual_seed(seed)


def initial_seed() -> int:
    return int(extension().default_generator(current_device()).initial_seed())


def get_rng_state(device: Where = None) -> torch.Tensor:
    return extension().default_generator(_index(device)).get_state()


def set_rng_state(state: torch.Tensor, device: Where = None) -> None:
    extension().default_generator(_index(device)).set_state(state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(states: list[torch.Tensor]) -> None:
    for index, state in enumerate(states):
        set_rng_state(state, index)
