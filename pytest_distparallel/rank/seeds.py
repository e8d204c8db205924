"""The random generators: seeding a rank's, and telling what other code has done to them."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy.random

from pytest_distparallel.comms.device_calls import aimed_at
from pytest_distparallel.compat.originals import copy_of
from pytest_distparallel.compat.private_python import entropy_of
from pytest_distparallel.compat.torch_originals import torch

PYTHON, NUMPY, TORCH, DEVICE = "random", "numpy", "torch", "the device"
ON_THE_CPU = (PYTHON, NUMPY, TORCH)
GENERATORS = (*ON_THE_CPU, DEVICE)
Use = Literal["untouched", "drawn", "seeded"]

# How far a Mersenne Twister is followed, to see whether it has only been drawn from.
_MANY_WORDS, _SOME_WORDS, _FEW_WORDS = 1 << 23, 1 << 21, 1 << 16
# Seeds by chance have 53 bits or more.
_LARGEST_USUAL_SEED = 2**32

# Bound now, since on a rank a test may mock the modules.
_random, _numpy = copy_of(random), copy_of(numpy.random)


def seed(value: int, generators: Collection[str] = GENERATORS) -> None:
    if PYTHON in generators:
        _random.seed(value)
    if NUMPY in generators:
        _numpy.seed(value)
    if DEVICE in generators and torch.accelerator.current_accelerator() is not None:
        state = torch.get_rng_state()
        # The one way to reach every kind of device.
        torch.manual_seed(value)
        torch.set_rng_state(state)
    if TORCH in generators:
        torch.default_generator.manual_seed(value)


def seed_the_rest(value: int, seeded: Collection[str], device: torch.device) -> set[str]:
    """All but those that the user has seeded. Returns those that it has seeded."""
    rest = set(GENERATORS) - set(seeded)
    own = _seed_of(device)
    if TORCH in seeded or (own is not None and own < _LARGEST_USUAL_SEED):
        rest.discard(DEVICE)
    seed(value, rest)
    return rest


def _seed_of(device: torch.device) -> int | None:
    read = _seed_reader(device)
    return read() if read else None


@functools.cache
def _seed_reader(device: torch.device) -> Callable[[], int] | None:
    """Found as the rank starts, before a test can have mocked it."""
    return getattr(torch.get_device_module(device), "initial_seed", None)


def watch_seeding(device: torch.device) -> Callable[[], set[str]]:
    """The result names the generators that have been seeded since."""
    origin, devices_seed = Origin.now(), _seed_of(device)

    def seeded() -> set[str]:
        now = Origin.now()
        found = {
            PYTHON: _twisters_use(origin.python, now.python, _SOME_WORDS) == "seeded",
            NUMPY: _twisters_use(origin.numpy, now.numpy or (), _SOME_WORDS) == "seeded",
            TORCH: origin.torch_seed != now.torch_seed,
            DEVICE: origin.torch_seed != now.torch_seed or _seed_of(device) != devices_seed,
        }
        return {name for name in found if found[name]}

    return seeded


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

    def uses(self, words: int = _MANY_WORDS) -> dict[str, Use]:
        """What has been done to each since. One that is past so many words seems seeded."""
        numpys = _twisters_use(self.numpy, _numpy_words(), words)
        # numpy keeps the entropy that it began with, until it is given a seed.
        if self.numpy is None and (entropy := entropy_of(_numpy.get_bit_generator())):
            is_fresh = _words_of(_numpy.MT19937(entropy)) == _numpy_words()
            numpys = "untouched" if is_fresh else "drawn"
        pythons = _twisters_use(self.python, _random.getstate()[1], words)
        return {PYTHON: pythons, NUMPY: numpys, TORCH: self._torchs_use()}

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


def _twisters_use(then: Sequence[int] | None, now: Sequence[int], words: int) -> Use:
    if not then or not now:
        return "seeded"
    if then == now:
        return "untouched"
    upcoming = _draw(now, 4)
    is_ahead = any(upcoming in _draw(then, count) for count in sorted({_FEW_WORDS, words}))
    return "drawn" if is_ahead else "seeded"


def _draw(state: Sequence[int], words: int) -> bytes:
    twin = _random.Random(0)
    twin.setstate((3, tuple(state), None))
    return bytes(twin.randbytes(4 * words))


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
        uses = self._origin.uses(_FEW_WORDS)
        if may_ask_device and self._read_device and uses[TORCH] == "untouched":
            is_drawn = self._read_device().tolist() != self._device_state
            uses[TORCH] = "drawn" if is_drawn else "untouched"
        return [name for name, use in uses.items() if use == "drawn"]
