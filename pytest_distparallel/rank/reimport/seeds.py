"""A new process's random generators owe nothing to its parent's, or to its siblings'."""

from __future__ import annotations

import random
import secrets
from collections.abc import Callable

import numpy.random
import torch

# Each generator's seeding function, and what shows whether it has been seeded since.
_GENERATORS: dict[Callable[[int], object], Callable[[], object]] = {
    random.seed: random.getstate,
    numpy.random.seed: lambda: numpy.random.get_state(legacy=False)["state"]["key"].tobytes(),
    torch.manual_seed: torch.initial_seed,
}
_by_chance: dict[Callable[[int], object], object] = {}


def seed_by_chance() -> None:
    for seed, read in _GENERATORS.items():
        seed(secrets.randbits(32))
        _by_chance[seed] = read()


def seed_the_unseeded(value: int) -> None:
    """Those that the worker's own imports have left to chance."""
    for seed, read in _GENERATORS.items():
        if _by_chance.pop(seed, None) == read():
            seed(value)
