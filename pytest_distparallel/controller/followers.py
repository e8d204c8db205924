"""Chooses the tests that ranks may run in a row, with no word from the pytest process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping

import pytest

from pytest_distparallel.controller.other_plugins import LateMarks, OtherPlugins
from pytest_distparallel.controller.plan import Plan
from pytest_distparallel.controller.scopes import must_leave_own_scopes
from pytest_distparallel.options import Options

# A test, and the one that pytest runs after it.
Pair = tuple[pytest.Item, pytest.Item | None]


class Followers:
    def __init__(
        self,
        session: pytest.Session,
        options: Options,
        plans: Mapping[pytest.Item, Plan],
        late_marks: LateMarks,
        others: OtherPlugins,
    ) -> None:
        self._session, self._plans = session, plans
        self._late_marks, self._others = late_marks, others
        self._places = {item: place for place, item in enumerate(session.items)}
        has_debugger = any(session.config.getoption(name, False) for name in ("usepdb", "trace"))
        # Only the main thread can put off a Ctrl-C.
        is_main = threading.current_thread() is threading.main_thread()
        self._is_off = has_debugger or bool(options.vary or options.trace) or not is_main

    def of(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        must_pause_before: Callable[[pytest.Item], bool],
    ) -> Iterator[Pair]:
        """The tests that are sure to run after this one, for as long as they all pass."""
        session, place = self._session, self._places.get(item, -1)
        if self._is_off or session.items[place : place + 2] != [item, nextitem]:
            return
        if session.shouldfail or session.shouldstop or not self._is_plain(item):
            return
        if self._others.need_one_test_at_a_time():
            return
        kind = self._plans[item].kind
        for at in range(place + 1, len(session.items)):
            follower, *after = session.items[at : at + 2]
            if not self._is_plain(follower) or self._plans[follower].kind != kind:
                return
            if must_leave_own_scopes(item, follower) or must_pause_before(follower):
                return
            yield follower, next(iter(after), None)

    def _is_plain(self, item: pytest.Item) -> bool:
        """Whether the ranks' results alone decide its verdict and their fate."""
        plan = self._plans.get(item)
        if plan is None or plan.isolate or plan.error or plan.skip is not None:
            return False
        return not self._late_marks.of(item)
