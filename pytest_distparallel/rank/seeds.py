"""The random generators: seeding a rank's, and telling what other code has done to them."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy.random

from pytest_distparallel.internals.of_collection import entropy_of
from pytest_distparallel.internals.originals import copy_of
from pytest_distparallel.internals.torch_originals import torch
from pytest_distparallel.rank.device_calls import aimed_at

PYTHON, NUMPY, TORCH, DEVICE = "random", "numpy", "torch", "the device"
ON_THE_CPU = (PYTHON, NUMPY, TORCH)
GENERATORS = (*ON_THE_CPU, DEVICE)
Use = Literal["untouched", "drawn", "seeded"]

# A Mersenne Twister renews its words once they have all been drawn.
_WORDS = 624
# Seeds by chance have 53 bits or more.
_LARGEST_USUAL_SEED = 2**32

# Bound now, since on a rank a test may mock the modules.
_random, _numpy = copy_of(random), copy_of(numpy.random)


def seed(value: int, generators: Collection[str] = GENERATORS) -> None:
    if PYTHON in generators:
        random.seed(value)
    if NUMPY in generators:
        numpy.random.seed(value)
    if DEVICE in generators and torch.accelerator.current_accelerator() is not None:
        state = torch.get_rng_state()
        # The one way to reach every kind of device.
        torch.manual_seed(value)
        torch.set_rng_state(state)
    if TORCH in generators:
        torch.default_generator.manual_seed(value)


def seed_the_rest(value: int, seeded: Collection[str], device: torch.device) -> None:
    """All but those that the user has seeded."""
    rest = set(GENERATORS) - set(seeded)
    own = getattr(torch.get_device_module(device), "initial_seed", None)
    if TORCH in seeded or (own and own() < _LARGEST_USUAL_SEED):
        rest.discard(DEVICE)
    seed(value, rest)


@dataclass(frozen=True)
class Origin:
    """Where the CPU's generators stood before the user's code ran. None if that went unseen."""

    python: Sequence[int]
    numpy: Sequence[int] | None
    torch_seed: int | None
    is_by_chance: bool = True

    @classmethod
    def now(cls) -> Origin:
        return cls(_random.getstate()[1], _numpy_words(), torch.initial_seed(), False)

    def uses(self, renewals: int = 2000) -> dict[str, Use]:
        """What has been done to each since. One that is past so many renewals seems seeded."""
        numpy_then = self.numpy
        # numpy keeps the entropy that it began with, until it is given a seed.
        if numpy_then is None and (entropy := entropy_of(_numpy.get_bit_generator())):
            numpy_then = _words_of(_numpy.MT19937(entropy))
        return {
            PYTHON: _twisters_use(self.python, _random.getstate()[1], renewals),
            NUMPY: _twisters_use(numpy_then, _numpy_words(), renewals),
            TORCH: self._torchs_use(),
        }

    def _torchs_use(self) -> Use:
        generator = torch.default_generator
        now = generator.initial_seed()
        if self.torch_seed not in (None, now) or (self.is_by_chance and now < _LARGEST_USUAL_SEED):
            return "seeded"
        fresh = torch.Generator().manual_seed(now)
        is_fresh = bytes(fresh.get_state().numpy()) == bytes(generator.get_state().numpy())
        return "untouched" if is_fresh else "drawn"


def _numpy_words() -> tuple[int, ...]:
    return _words_of(_numpy.get_bit_generator())


def _words_of(source: Any) -> tuple[int, ...]:
    """In the form that Python's generator has. Empty for one of another kind."""
    state = source.state["state"]
    is_twister = source.state["bit_generator"] == "MT19937"
    return (*state["key"].tolist(), int(state["pos"])) if is_twister else ()


def _twisters_use(then: Sequence[int] | None, now: Sequence[int], renewals: int) -> Use:
    if not then or not now:
        return "seeded"
    if then == now:
        return "untouched"
    twin = _random.Random(0)
    twin.setstate((3, tuple(then), None))
    for _ in range(renewals):
        if twin.getstate()[1][:_WORDS] == now[:_WORDS]:
            return "drawn"
        twin.getrandbits(32 * _WORDS)
    return "seeded"


class DrawWatch:
    """Tells which generators a test has drawn from with no seed of the user's."""

    def __init__(self, value: int, device: torch.device) -> None:
        """`value` is the seed that the plugin has given."""
        python = _random.Random(value).getstate()[1]
        words = _numpy.RandomState(value).get_state()
        self._origin = Origin(python, (*words[1].tolist(), int(words[2])), value, False)
        self._read_device = None
        if device.type != "cpu" and hasattr(torch.get_device_module(device), "get_rng_state"):
            self._read_device = aimed_at(device, "get_rng_state")
            self._device_state = self._read_device().tolist()

    def unseeded(self, may_ask_device: bool) -> list[str]:
        uses = self._origin.uses(renewals=50)
        if may_ask_device and self._read_device and uses[TORCH] == "untouched":
            is_drawn = self._read_device().tolist() != self._device_state
            uses[TORCH] = "drawn" if is_drawn else "untouched"
        return [name for name, use in uses.items() if use == "drawn"]
