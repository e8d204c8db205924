"""Where the generators stand as a test begins, and as a fixture of a wider scope does.

Each test starts from the same state. Wider fixtures outlive it, so no two of them may.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.rank import seeds
from pytest_distparallel.rank.baseline import value_of, write_switches
from pytest_distparallel.rank.switches import random_switches


@dataclass
class _Stream:
    """The numbers that follow from one seed."""

    state: object
    is_users: bool


class RandomStreams:
    """A pytest plugin."""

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
