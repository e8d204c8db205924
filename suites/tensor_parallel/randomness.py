"""Random streams beside a device's default one, as Megatron keeps for dropout on shards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import _random


def get_state(device: torch.device) -> Tensor:
    return _generator_owner(device).get_rng_state()


def set_state(device: torch.device, state: Tensor) -> None:
    _generator_owner(device).set_rng_state(state)


def _generator_owner(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    return module if hasattr(module, "set_rng_state") else torch


class Streams:
    """Named generator states, each of which can stand in for the default one for a while."""

    def __init__(self, device: torch.device, **seeds: int) -> None:
        self._device = device
        self._states = {
            name: torch.Generator(device).manual_seed(seed).get_state()
            for name, seed in seeds.items()
        }

    @contextmanager
    def fork(self, name: str) -> Iterator[None]:
        default = get_state(self._device)
        set_state(self._device, self._states[name])
        try:
            yield
        finally:
            self._states[name] = get_state(self._device)
            set_state(self._device, default)


@contextmanager
def per_shard_streams_off() -> Iterator[None]:
    """Turn off the offset that DTensor gives each shard. A random operator must have run."""
    tracker = _random._rng_tracker
    assert tracker is not None
    tracker.distribute_region_enabled = False
    try:
        yield
    finally:
        tracker.distribute_region_enabled = True
