"""Keeps count of the fixtures whose teardown would be lost if the rank were killed."""

from __future__ import annotations

import inspect
from collections.abc import Generator
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.protocol.messages import Holding
from pytest_distparallel.rank.link import Link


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

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if self._wider == {fixturedef}:
            self._link.send(Holding(False))
        self._wider.discard(fixturedef)
        self.of_the_test.discard(fixturedef)


def _may_tear_down(fixture: pytest.FixtureDef[Any]) -> bool:
    """By going on after its `yield`, or through `request.addfinalizer`."""
    can = inspect.isgeneratorfunction(fixture.func) or "request" in fixture.argnames
    return can and not private_pytest.is_pytests_own(fixture)
