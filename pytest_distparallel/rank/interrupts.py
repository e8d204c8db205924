"""The controller interrupts a rank with SIGINT, which must reach a test and spare its teardown."""

from __future__ import annotations

import contextlib
import inspect
import traceback
import unittest
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.originals import os, raw_signal, signal
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.messages import Holding
from pytest_distparallel.rank.link import Link

_SIGINT = Patch(
    Where.RANK,
    "The `SIGINT` handler, between tests and in teardowns",
    "An interrupt reaches only the test that it is meant for",
)


class CutShort(Exception):
    """Ends one fixture's teardown. KeyboardInterrupt would make pytest forget all the others."""


_cuts: list[CutShort] = []


class Interruptible:
    """A context outside which SIGINT does nothing, as the work that it was meant for has ended."""

    def __init__(self) -> None:
        self._handler: Any = signal.default_int_handler
        previous = self.shut()
        _SIGINT.undone_by(lambda: raw_signal.signal(signal.SIGINT, previous))

    def __enter__(self) -> None:
        raw_signal.signal(signal.SIGINT, self._handler)

    def __exit__(self, *_: object) -> None:
        # A wider fixture may have set a handler of its own.
        self._handler = self.shut() or signal.default_int_handler

    def shut(self) -> Any:
        # Children would inherit SIG_IGN.
        return raw_signal.signal(signal.SIGINT, _do_nothing)


@contextlib.contextmanager
def tearing_down() -> Iterator[None]:
    """A teardown goes on, unless `Teardowns.cut_short` is called."""
    __tracebackhide__ = True
    _replace(signal.default_int_handler, _cut_short)
    try:
        yield
    finally:
        _replace(_cut_short, signal.default_int_handler)
        _cuts.clear()


def skipped_by(interrupt: BaseException, item: object) -> list[Callable[[], object]]:
    """unittest does not tear down after an interrupt, as it would have once the peer had gone."""
    if not isinstance(case := getattr(item, "instance", None), unittest.TestCase):
        return []
    body = getattr(getattr(item, "function", None), "__code__", None)
    is_in_body = any(f.f_code is body for f, _ in traceback.walk_tb(interrupt.__traceback__))
    return [case.tearDown, case.doCleanups] if is_in_body else [case.doCleanups]


def _replace(handler: Any, by: Any) -> None:
    if raw_signal.getsignal(signal.SIGINT) is handler:
        raw_signal.signal(signal.SIGINT, by)


def _cut_short(*_: object) -> None:
    __tracebackhide__ = True
    if _cuts:
        raise _cuts.pop()


def _do_nothing(*_: object) -> None:
    pass


class Teardowns:
    """A pytest plugin. The controller is told of wider fixtures, and asks about a test's own."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._wider: set[object] = set()
        self.of_the_test: set[object] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if _may_tear_down(fixturedef):
            if request.scope != "function" and not self._wider:
                self._link.send(Holding(True))
            (self.of_the_test if request.scope == "function" else self._wider).add(fixturedef)
        return (yield)

    def cut_short(self) -> None:
        """From another thread."""
        if raw_signal.getsignal(signal.SIGINT) is _cut_short:
            _cuts.append(CutShort("the controller has stopped waiting for this teardown"))
            lifetime.signal_main_thread(os.getpid(), signal.SIGINT)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if self._wider == {fixturedef}:
            self._link.send(Holding(False))
        self._wider.discard(fixturedef)
        self.of_the_test.discard(fixturedef)


def _may_tear_down(fixture: pytest.FixtureDef[Any]) -> bool:
    """By going on after its `yield`, or through `request.addfinalizer`."""
    can = inspect.isgeneratorfunction(fixture.func) or "request" in fixture.argnames
    return can and not private_pytest.is_pytests_own(fixture)
