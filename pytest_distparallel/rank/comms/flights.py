"""Watches the tensors of an asynchronous call, from its launch until the test waits for it.

A call is in flight until then however soon the backend is done, so no finding depends on timing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_distparallel.internals import of_python, of_torch, of_torch_access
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


@dataclass
class _Flight:
    operation: Operation
    claims: Sequence[_Claim]
    # A wait for any of these is one for the call: its futures, and all that are made from them.
    futures: tuple[weakref.ref[Any], ...] = ()
    # Those of them that come after a callback. None if there is no callback.
    heirs: tuple[weakref.ref[Any], ...] | None = None

    def has(self, future: object) -> bool:
        return any(ref() is future for ref in self.futures)

    @property
    def is_lost(self) -> bool:
        """The test has let its callback's future go, so the callback tells it in its own way."""
        return bool(self.heirs) and all(ref() is None for ref in self.heirs or ())


class Flights:
    def __init__(self, report: Callable[[Race], None]) -> None:
        self._report = report
        self._flights: dict[int, _Flight] = {}
        self._reported: set[object] = set()
        self._thread = threading.local()
        self._watch = of_torch_access.AccessWatch(self._touch)
        self._later_nodes = of_torch_access.LaterNodes(self._adjust_watch)

    def install(self) -> None:
        of_torch_access.intercept_group_calls(self._call_from_python)
        of_torch_access.after_each_comm_hook(self.end_with)
        of_torch_access.after_each_backward_pass(self._after_backward_pass)

    def _after_backward_pass(self) -> None:
        if not of_torch.is_in_backward_pass():
            self._later_nodes.forget()
        self._adjust_watch()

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
                flight.futures += (weakref.ref(future),)

    def pass_on(self, futures: Sequence[object], made: object) -> None:
        for flight in self._behind(futures):
            flight.futures += (weakref.ref(made),)
            if flight.heirs is not None:
                flight.heirs += (weakref.ref(made),)

    def add_callback(self, proceed: Callable[[], Any], future: object) -> Any:
        """From now on the callback may touch the tensors, on this thread or on the backend's."""
        __tracebackhide__ = True
        flights = self._behind([future])
        for flight in flights:
            self._compare(flight)
            flight.claims = [replace(claim, checksum=None) for claim in flight.claims]
            flight.heirs = flight.heirs or ()
        was_inside, self._thread.may_call_back = self._may_be_callback(), True
        try:
            made = proceed()
        finally:
            self._thread.may_call_back = was_inside
        if made is None:
            self._end([flight.operation.issued for flight in flights])
        return made

    def end_with(self, future: object) -> None:
        flights = filter(self._concerns_this_thread, self._behind([future]))
        self._end([flight.operation.issued for flight in flights])

    def _behind(self, futures: Sequence[object]) -> list[_Flight]:
        return [f for f in list(self._flights.values()) if any(map(f.has, futures))]

    def _may_be_callback(self) -> bool:
        is_backends = of_python.listed_thread(callers.acting_for()) is None
        return is_backends or getattr(self._thread, "may_call_back", False)

    def _concerns_this_thread(self, flight: _Flight) -> bool:
        """What a callback does is no race, and its waits, which come at any time, end nothing."""
        return flight.heirs is None or not (flight.is_lost or self._may_be_callback())

    def finish(self, is_clean: bool) -> None:
        """At the end of a test. One that broke off has a reason not to have waited."""
        flights, self._flights = self._flights, {}
        for flight in flights.values():
            if is_clean and flight.heirs is None:
                self._tell(Race("never waited", flight.operation))
        self._reported.clear()
        self._later_nodes.forget()
        self._adjust_watch()

    def _end(self, ids: Sequence[int]) -> None:
        lost = [issued for issued, flight in list(self._flights.items()) if flight.is_lost]
        for flight in filter(None, [self._flights.pop(issued, None) for issued in (*ids, *lost)]):
            self._compare(flight)
        self._adjust_watch()

    def _compare(self, flight: _Flight) -> None:
        summed = (claim for claim in flight.claims if claim.checksum is not None)
        if any(_checksum(claim) not in (None, claim.checksum) for claim in summed):
            self._tell(Race("changed unseen", flight.operation, site=callers.users_line()))

    def _adjust_watch(self) -> None:
        self._watch.switch(on=bool(self._flights))
        if self._flights:
            # The engine gives each node the modes that the backward pass began with.
            self._later_nodes.follow()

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
                    if meets(Region.of(tensor)) and self._concerns_this_thread(flight):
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
