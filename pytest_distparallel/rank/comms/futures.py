"""Observes waits on futures, for those that only the ranks' own calls and threads can complete."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pytest_distparallel.internals import of_torch_waits
from pytest_distparallel.internals.originals import functools, weakref
from pytest_distparallel.rank.comms.callers import Callers
from pytest_distparallel.rank.comms.flights import Flights
from pytest_distparallel.rank.comms.ledger import Ledger
from pytest_distparallel.wire import lanes


class Futures:
    def __init__(
        self, ledger: Ledger, callers: Callers, rank: int, flights: Flights | None
    ) -> None:
        self._ledger, self._callers, self._rank, self._flights = ledger, callers, rank, flights
        # Those of works, and all that are made from them. RPC's, for one, are not among them.
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        of_torch_waits.intercept_future_use(self._wait, self._then, self._collect)

    def add(self, future: object) -> None:
        self._known.add(future)

    def _is_known(self, future: object) -> bool:
        return future in self._known or of_torch_waits.is_completed_by_python(future)

    def _wait(self, proceed: Callable[[], Any], future: Any) -> Any:
        __tracebackhide__ = True
        if self._flights:
            self._flights.end_with(future)
        if future.done() or not self._is_known(future):
            return proceed()
        fields = {"name": "wait", "lane": lanes.FUTURE, "members": [self._rank]}
        call = self._ledger.aside(fields | self._callers.trace().fields(), timeout=lambda: None)
        return self._ledger.block_on([call], proceed, is_wait=True)

    def _then(self, proceed: Callable[[], Any], future: object, *_: object) -> Any:
        __tracebackhide__ = True
        if self._flights:
            proceed = functools.partial(self._flights.add_callback, proceed, future)
        return self._collect(proceed, [future])

    def _collect(self, proceed: Callable[[], Any], futures: Sequence[object]) -> Any:
        __tracebackhide__ = True
        made = proceed()
        if made is not None and self._flights:
            self._flights.pass_on(futures, made)
        if made is not None and all(map(self._is_known, futures)):
            self._known.add(made)
        return made
