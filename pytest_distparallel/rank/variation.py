"""How ranks differ: their seeds, and under --dist-vary their hash order and delays.

All of it follows from a seed, and is the same on every machine.
"""

from __future__ import annotations

import os
import random
from collections.abc import Mapping

from pytest_distparallel.comms.events import Listener
from pytest_distparallel.compat.originals import time
from pytest_distparallel.protocol.specs import RankSpec

# Each hash order needs an interpreter for every rank, so later variations use them again.
HASH_ORDERS = 4
# A variation's seed is the run's, plus this for each variation before it.
_STRIDE = 1_000_000
_DELAYS = 0.005, 0.03
# The slow rank is held up at each of so many places, and the others at a share of them.
_EARLY_PLACES = 8


def seeds(first: int, count: int) -> list[int]:
    return [first + _STRIDE * index for index in range(count)]


def hash_seed(seed: int, rank: int) -> int:
    index, run = divmod(seed, _STRIDE)
    return _generator("hash", run, index % HASH_ORDERS).getrandbits(31) + rank + 1


def set_hash_order_of_children(spec: RankSpec, users_variables: Mapping[str, str]) -> None:
    """In a new interpreter. Unless it is varied, they choose theirs by chance as under torchrun."""
    if spec.variation is None:
        os.environ.pop("PYTHONHASHSEED", None)
        os.environ.update({k: v for k, v in users_variables.items() if k == "PYTHONHASHSEED"})


def import_seed(spec: RankSpec) -> int:
    """For what a module draws as it loads, which a test must not draw again.

    In a variation, parameters that are drawn at random are the same on every rank.
    """
    return random_seed("import", spec.rank if spec.variation is None else 0)


def random_seed(seed: object, rank: int) -> int:
    """Unlike the rank itself, it is no seed that a test would give to a model to compare with."""
    return _generator("random", seed).getrandbits(31) + rank


def delay(seed: int, rank: int, size: int, place: int) -> float:
    """The seconds for which a rank is held up at one of a test's places, counted from 0.

    Each rank in turn is the slow one. Delays thin out, so a long test gains a second or less.
    """
    draw = _generator("delay", seed, rank, place)
    shortest, longest = _DELAYS
    if place < _EARLY_PLACES and sum(divmod(seed, _STRIDE)) % size == rank:
        return longest
    is_held_up = draw.random() < _EARLY_PLACES / 2 / max(place, _EARLY_PLACES)
    return is_held_up * draw.uniform(0, shortest if place < _EARLY_PLACES else longest)


def _generator(*parts: object) -> random.Random:
    # A string seeds it through SHA-512, and so whatever the hash seed.
    return _Random(repr(parts))


# Bound now, since on a rank a test may mock the module.
_Random = random.Random


class Delays(Listener):
    """Holds a rank up as a test begins, before its calls and after its waits.

    At --dist-checks=off no call is seen, so only the first delay remains.
    """

    def __init__(self, seed: int, rank: int, size: int) -> None:
        self._seed, self._rank, self._size, self._place = seed, rank, size, 0

    def test_began(self) -> None:
        # So that a test is delayed alike whichever tests came before it.
        self._place = 0
        self._pause()

    def call_coming(self) -> None:
        self._pause()

    def wait_returned(self, call: object) -> None:
        self._pause()

    def _pause(self) -> None:
        self._place += 1
        if seconds := delay(self._seed, self._rank, self._size, self._place - 1):
            time.sleep(seconds)
