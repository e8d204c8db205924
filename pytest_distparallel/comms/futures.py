"""Follows calls through their futures, and observes the waits that only the ranks can end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pytest_distparallel.comms import waits
from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.comms.races import Flights
from pytest_distparallel.compat.originals import functools, weakref
from pytest_distparallel.protocol import lanes


class Futures:
    def __init__(self, ledger: Ledger, callers: Callers, rank: int, flights: Flights) -> None:
        self._ledger, self._callers, self._rank, self._flights = ledger, callers, rank, flights
        # Those of works, and all that are made from them. RPC's, for one, are not among them.
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        # The calls that are complete once a future is.
        self._behind: weakref.WeakKeyDictionary[Any, Sequence[Call]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        waits.intercept_future_use(self._wait, self._then, self._collect, self._learn)
        waits.after_each_comm_hook(self._learn)

    def add(self, future: Any, calls: Sequence[Call]) -> None:
        self._known.add(future)
        if not waits.is_done(future):
            waits.when_done(future, self._ledger.expect_future(calls))
        self._behind[future] = calls

    def _is_known(self, future: object) -> bool:
        return future in self._known or waits.is_completed_by_python(future)

    def _calls_of(self, future: object) -> Sequence[Call]:
        return self._behind.get(future, ()) if waits.is_future(future) else ()

    def _learn(self, future: object) -> None:
        self._flights.end(self._calls_of(future))

    def _wait(self, proceed: Callable[[], Any], future: Any) -> Any:
        __tracebackhide__ = True
        self._learn(future)
        is_pending = waits.is_future(future) and not waits.is_done(future)
        if not (is_pending and self._is_known(future)):
            return proceed()
        fields = {"name": "wait", "lane": lanes.FUTURE, "members": [self._rank]}
        call = self._ledger.aside(fields | self._callers.trace().fields(), timeout=lambda: None)
        return self._ledger.block_on([call], proceed, is_wait=True)

    def _then(self, attach: Callable[[Any], Any], future: object, callback: Any) -> Any:
        __tracebackhide__ = True
        callback = self._flights.calling_back(self._calls_of(future), callback)
        return self._collect(functools.partial(attach, callback), [future])

    def _collect(self, proceed: Callable[[], Any], futures: Sequence[object]) -> Any:
        __tracebackhide__ = True
        if (made := proceed()) is not None:
            self._behind[made] = [call for future in futures for call in self._calls_of(future)]
            if all(map(self._is_known, futures)):
                self._known.add(made)
        return made
