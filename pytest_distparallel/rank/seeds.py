"""The random generators: a rank's seeds, their reset for each test, and who has drawn from them.

The numbers that seed them come from variation.py.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy.random
import pytest

from pytest_distparallel.comms.device_calls import aimed_at
from pytest_distparallel.compat.originals import copy_of, ctypes, functools
from pytest_distparallel.compat.private_python import entropy_of
from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.integrations import randomly
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import variation
from pytest_distparallel.rank.global_state import Switch, value_of, write_switches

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
        ours = seed_the_rest(value, seeded, device)
        self._watch = DrawWatch(value, device)

        def seed_for(fixture: object) -> int:
            return variation.random_seed((spec.variation, fixture), spec.rank)

        self.streams = RandomStreams(device, ours, seed_for) if spec.reset_between_tests else None

    def seed_anew(self, value: int) -> None:
        seed(value)
        self._watch = DrawWatch(value, self._device)

    def unseeded(self, may_ask_device: bool) -> list[str]:
        """The generators that have been drawn from, with no seed of the user's."""
        earlier = self.streams.drawn_by_fixtures if self.streams else ()
        names = {TORCH if name == DEVICE else name for name in earlier}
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
        PYTHON: Switch("Python's random state", random.getstate, random.setstate),
        NUMPY: Switch("numpy's random state", read_numpy, write_numpy),
        TORCH: generator("torch's random state", torch.get_rng_state, torch.set_rng_state),
    }
    if hasattr(module := torch.get_device_module(device), "set_rng_state"):
        read = aimed_at(device, "get_rng_state")
        switches[DEVICE] = generator("the device's random state", read, module.set_rng_state)
    return switches


@dataclass
class _Stream:
    """The numbers that follow from one seed."""

    state: object
    is_users: bool


class RandomStreams:
    """A pytest plugin. Each test starts from the same state of the generators.

    Fixtures of a wider scope outlive a test, so each gets a seed of its own and no two draw alike.
    """

    def __init__(
        self, device: torch.device, unseeded: Collection[str], seed_for: Callable[[object], int]
    ) -> None:
        """`unseeded` are the generators that only the plugin has seeded."""
        self._device, self._seed_for = device, seed_for
        self._switches = random_switches(device)
        self._first = {g: _Stream(state, g not in unseeded) for g, state in self._read().items()}
        self._current = dict(self._first)
        # The states that `put_back` has left, until the next test begins.
        self._left: dict[str, object] | None = None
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
        states = {name: stream.state for name, stream in self._current.items()}
        left, self._left = self._left, None
        if states != left:
            self._write(states)

    def put_back(self) -> str | None:
        """After a test. Says which generator cannot be, such as one of another kind."""
        streams = dict(self._first)
        for kept in self._kept.values():
            streams |= kept
        states = {name: stream.state for name, stream in streams.items()}
        problem = self._write(states)
        self._left = None if problem else states
        return problem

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
        value_of(seed, self._seed_for((*code, *place)), ours)
        start, was_seeded = self._read(), watch_seeding(self._device)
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
