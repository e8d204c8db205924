"""How ranks differ: their seeds, and under --dist-vary their hash order and schedule.

All of it follows from a seed, and is the same on every machine.
"""

from __future__ import annotations

import os
import random
from collections.abc import Mapping

from pytest_distparallel.protocol.messages import Schedule
from pytest_distparallel.protocol.specs import RankSpec

# Each hash order needs an interpreter for every rank, so later variations use them again.
HASH_ORDERS = 4
# A variation's seed is the run's, plus this for each variation before it.
_STRIDE = 1_000_000
# The variation, counted from 0, in which no rank leads.
_TOGETHER = 2


def seeds(first: int, count: int) -> list[int]:
    """A seed that names a later variation is run by itself, or else ahead of the usual ones."""
    usual = [first % _STRIDE + _STRIDE * index for index in range(count)]
    return [first] * count if count < 2 else list(dict.fromkeys([first, *usual]))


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


def schedule(seed: int, size: int) -> Schedule | None:
    """The likeliest come first: it is mostly rank 0 that writes, and else the last one."""
    if size < 2:
        return None
    index = seed // _STRIDE % (2 * size + 1)
    if index == _TOGETHER:
        return Schedule("together")
    turn, is_ahead = divmod(index - (index > _TOGETHER), 2)
    rank = [0, size - 1, *range(1, size - 1)][turn]
    order = (rank, *(other for other in range(size) if other != rank))
    # The one reverses the other, so the two try each pair of ranks both ways.
    return Schedule("ahead", order) if is_ahead else Schedule("behind", order[::-1])


def _generator(*parts: object) -> random.Random:
    # A string seeds it through SHA-512, and so whatever the hash seed.
    return _Random(repr(parts))


# Bound now, since on a rank a test may mock the module.
_Random = random.Random
