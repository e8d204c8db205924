"""Watches the tensors of an asynchronous call, from its launch until the test waits for it.

A call is in flight until then however soon the backend is done, so no finding depends on timing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_distparallel.internals import of_torch, of_torch_access
from pytest_distparallel.internals.of_torch_access import Access
from pytest_distparallel.internals.originals import threading, weakref
from pytest_distparallel.internals.torch_originals import torch
from pytest_distparallel.rank.comms import callers
from pytest_distparallel.rank.comms.buffers import Buffers
from pytest_distparallel.rank.comms.ledger import Call
from pytest_distparallel.rank.comms.regions import Region
from pytest_distparallel.wire.calls import Operation, Race

_MOST_RACES = 8


@dataclass(frozen=True)
class _Claim:
    # Weak, so that the tensors die as they would without us.
    storage: weakref.ref[torch.UntypedStorage]
    region: Region
    is_filled: bool
    # Of an input. It shows a change that no operator on this thread made.
    checksum: int | None = None


@dataclass(frozen=True)
class _Flight:
    operation: Operation
    claims: Sequence[_Claim]
    # Once it has a future, that stands for it. One that Python lets go may be waited for in C++.
    future: weakref.ref[Any] | None = None

    @property
    def is_lost(self) -> bool:
        return self.future is not None and self.future() is None


class Flights:
    def __init__(self, report: Callable[[Race], None]) -> None:
        self._report = report
        self._flights: dict[int, _Flight] = {}
        self._reported: set[object] = set()
        self._thread = threading.local()
        self._watch = of_torch_access.AccessWatch(self._touch)

    def install(self) -> None:
        of_torch_access.intercept_group_calls(self._call_from_python)
        of_torch_access.after_each_backward_pass(self._adjust_watch)

    def _call_from_python(self, proceed: Callable[[], Any], *_: object) -> Any:
        __tracebackhide__ = True
        # torch's own code, such as DDP's, may wait where we cannot see.
        self._thread.is_watched = not callers.is_torchs_own_call()
        try:
            return proceed()
        finally:
            self._thread.is_watched = False
            # Only here, as the dispatcher puts a thread's modes back when an operator returns.
            self._adjust_watch()

    def check(self, call: Call, buffers: Buffers) -> None:
        """Before a launch: its tensors may be another call's."""
        accesses = [(tensor, False, False) for tensor in buffers.inputs]
        self._touch(call.operation.name, [(t, True, False) for t in buffers.outputs] + accesses)

    def begin(self, call: Call, buffers: Buffers) -> None:
        operation = call.operation
        is_awaited = operation.blocks or operation.name == "monitored_barrier"
        if is_awaited or not getattr(self._thread, "is_watched", False):
            return
        with of_torch.unobserved():
            filled = [_claim(tensor, True) for tensor in buffers.outputs if _has_memory(tensor)]
            read = [_claim(tensor, False) for tensor in buffers.inputs if _has_memory(tensor)]
        read = [
            replace(claim, checksum=_checksum(claim))
            for claim in read
            if not any(
                o.storage() is claim.storage() and o.region.overlaps(claim.region) for o in filled
            )
        ]
        self._flights[operation.issued] = _Flight(operation, [*filled, *read])

    def end(self, calls: Iterable[Call]) -> None:
        """The test waits for these calls, or has learnt that they are complete."""
        self._end([call.operation.issued for call in calls])

    def hand_to(self, future: object, calls: Iterable[Call]) -> None:
        for issued in (call.operation.issued for call in calls):
            if flight := self._flights.get(issued):
                self._flights[issued] = replace(flight, future=weakref.ref(future))
        if of_torch.is_in_backward_pass():
            # A communication hook's future goes back to DDP's reducer.
            self.end_with(future)

    def end_with(self, future: object) -> None:
        flights = list(self._flights.items())
        self._end([issued for issued, f in flights if f.future and f.future() is future])

    def finish(self, is_clean: bool) -> None:
        """At the end of a test. One that broke off has a reason not to have waited."""
        flights, self._flights = self._flights, {}
        for flight in flights.values():
            if is_clean and flight.future is None:
                self._tell(Race("never waited", flight.operation))
        self._reported.clear()
        self._adjust_watch()

    def _end(self, ids: Sequence[int]) -> None:
        for flight in filter(None, [self._flights.pop(issued, None) for issued in ids]):
            if any(
                c.checksum is not None and _checksum(c) not in (None, c.checksum)
                for c in flight.claims
            ):
                self._tell(Race("changed unseen", flight.operation, site=callers.users_line()))
        self._adjust_watch()

    def _adjust_watch(self) -> None:
        self._watch.switch(on=bool(self._flights))

    def _touch(self, action: str, accesses: Sequence[Access]) -> None:
        if not self._flights:
            return
        with of_torch.unobserved():
            for tensor, is_written, picks in accesses:
                if flight := self._flight_at(tensor, is_written, picks):
                    kind: Any = "changed" if is_written else "read"
                    self._tell(Race(kind, flight.operation, action, callers.users_line()))

    def _flight_at(self, tensor: torch.Tensor, is_written: bool, picks: bool) -> _Flight | None:
        if not _has_memory(tensor):
            return None
        storage = tensor.untyped_storage()
        for flight in list(self._flights.values()):
            for claim in flight.claims:
                if claim.storage() is storage and (is_written or claim.is_filled):
                    meets = claim.region.contains if picks else claim.region.overlaps
                    if meets(Region.of(tensor)) and not flight.is_lost:
                        return flight
        return None

    def _tell(self, race: Race) -> None:
        """The first race of each line that launches; the rest follow from it."""
        if race.operation.site not in self._reported and len(self._reported) < _MOST_RACES:
            self._reported.add(race.operation.site)
            self._report(race)


def _has_memory(tensor: torch.Tensor) -> bool:
    return of_torch_access.has_own_memory(tensor) and torch.numel(tensor) > 0


def _claim(tensor: torch.Tensor, is_filled: bool) -> _Claim:
    return _Claim(weakref.ref(tensor.untyped_storage()), Region.of(tensor), is_filled)


def _checksum(claim: _Claim) -> int | None:
    storage = claim.storage()
    return None if storage is None else claim.region.checksum(storage)
