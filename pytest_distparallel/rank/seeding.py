"""Gives a rank its own seeds, and tells which of them a test has relied on."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy.random
import pytest

from pytest_distparallel.comms.device_calls import aimed_at
from pytest_distparallel.compat.originals import copy_of, ctypes, functools
from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.integrations import randomly
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import seeds, variation
from pytest_distparallel.rank.switches import Switch, value_of, write_switches


class Seeding:
    def __init__(
        self, config: pytest.Config, spec: RankSpec, device: torch.device, seeded: Collection[str]
    ) -> None:
        """`seeded` are the generators that the suite has seeded as it loaded."""
        self._device = device
        if spec.variation is None:
            randomly.differ_by_rank(config, spec.rank)
        else:
            randomly.leave_seeds_alone(config)
        value = variation.random_seed(spec.variation, spec.rank)
        ours = seeds.seed_the_rest(value, seeded, device)
        self._watch = seeds.DrawWatch(value, device)

        def seed_for(fixture: object) -> int:
            return variation.random_seed((spec.variation, fixture), spec.rank)

        self.streams = RandomStreams(device, ours, seed_for) if spec.reset_between_tests else None

    def seed_anew(self, seed: int) -> None:
        seeds.seed(seed)
        self._watch = seeds.DrawWatch(seed, self._device)

    def unseeded(self, may_ask_device: bool) -> list[str]:
        """The generators that have been drawn from, with no seed of the user's."""
        earlier = self.streams.drawn_by_fixtures if self.streams else ()
        names = {seeds.TORCH if name == seeds.DEVICE else name for name in earlier}
        return sorted(names.union(self._watch.unseeded(may_ask_device)))


# 624 words and a position.
_MERSENNE_STATE_BYTES = 625 * 4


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


@dataclass
class _Stream:
    """The numbers that follow from one seed."""

    state: object
    is_users: bool


class RandomStreams:
    """A pytest plugin. Each test starts from the same state of the generators.

    Fixtures of a wider scope outlive it, so no two of them may.
    """

    def __init__(
        self, device: torch.device, unseeded: Collection[str], seed_for: Callable[[object], int]
    ) -> None:
        """`unseeded` are the generators that only the plugin has seeded."""
        self._device, self._seed_for = device, seed_for
        self._switches = random_switches(device)
        self._first = {g: _Stream(state, g not in unseeded) for g, state in self._read().items()}
        self._current = dict(self._first)
        self._kept: dict[pytest.FixtureDef[Any], dict[str, _Stream]] = {}
        self._drawn: dict[pytest.FixtureDef[Any], set[str]] = {}
        # What the present test's wider fixtures have drawn from, with no seed of the user's.
        self.drawn_by_fixtures: frozenset[str] = frozenset()

    def begin_test(self, item: pytest.Item) -> None:
        """A fixture's seed would make the ranks alike again in tests that do not even use it."""
        self._current, self.drawn_by_fixtures = dict(self._first), frozenset()
        for fixture, streams in self._kept.items():
            if _may_use(item, fixture):
                self._current |= streams
                self.drawn_by_fixtures |= self._drawn[fixture]
        self._write({name: stream.state for name, stream in self._current.items()})

    def put_back(self) -> str | None:
        """After a test. Says which generator cannot be, such as one of another kind."""
        streams = dict(self._first)
        for kept in self._kept.values():
            streams |= kept
        return self._write({name: stream.state for name, stream in streams.items()})

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        before = self._read()
        # Any other has been seeded for this test alone, as by pytest-randomly.
        streams = {g: stream for g, stream in self._current.items() if stream.state == before[g]}
        ours = {name for name, stream in streams.items() if not stream.is_users}
        code = getattr(fixturedef.func, "__module__", ""), fixturedef.argname
        place = request.node.nodeid, getattr(request, "param_index", 0)
        value_of(seeds.seed, self._seed_for((*code, *place)), ours)
        start, was_seeded = self._read(), seeds.watch_seeding(self._device)
        try:
            return (yield)
        finally:
            after, seeded = self._read(), was_seeded()
            drawn = {name for name in streams if after[name] != start[name]} - seeded
            kept = {name: _Stream(after[name], True) for name in after.keys() & seeded}
            for name in drawn - ours:
                streams[name].state, kept[name] = after[name], streams[name]
            self._kept[fixturedef], self._drawn[fixturedef] = kept, drawn & ours
            self._current |= kept
            self.drawn_by_fixtures |= drawn & ours
            self._write({name: before[name] for name in ours - seeded})

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._kept.pop(fixturedef, None)
        self._drawn.pop(fixturedef, None)

    def _read(self) -> dict[str, object]:
        return {name: value_of(switch.read) for name, switch in self._switches.items()}

    def _write(self, states: Mapping[str, object]) -> str | None:
        return write_switches([(self._switches[name], state) for name, state in states.items()])


def _may_use(item: pytest.Item, fixture: pytest.FixtureDef[Any]) -> bool:
    """No hook tells of a request for one that is set up already."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    asks_by_name = code is not None and "getfixturevalue" in code.co_names
    return asks_by_name or fixture.argname in getattr(item, "fixturenames", ())
