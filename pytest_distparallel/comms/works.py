"""Knows which calls a wait is for, by its work or by its tensors, and which are in one batch."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

from pytest_distparallel.comms.ledger import Call
from pytest_distparallel.comms.tensor_access import storage_address
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.originals import threading
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.protocol.calls import WINDOW


class Works:
    """By address, so that what the test drops dies as it would without us."""

    def __init__(self, in_flight: Container[Call]) -> None:
        self._in_flight = in_flight
        self._recent: dict[int, list[Call]] = {}
        # Those that are too old for that, but are still watched.
        self._old: dict[int, list[Call]] = {}
        self._by_storage: dict[int, list[Call]] = {}

    def clear(self) -> None:
        self._recent, self._old, self._by_storage = {}, {}, {}

    def add(self, work: dist.Work, calls: list[Call]) -> None:
        self.take(work)
        self._recent[private_torch.address_of(work)] = calls
        # A work that nobody waits for in Python leaves its entry behind, so the oldest go.
        if len(self._recent) > WINDOW:
            oldest = self._recent.pop(address := next(iter(self._recent)), [])
            if self._is_in_flight(oldest):
                self._old[address] = oldest
                if len(self._old) % WINDOW == 0:
                    self._old = {a: c for a, c in self._old.items() if self._is_in_flight(c)}

    def _is_in_flight(self, calls: list[Call]) -> bool:
        return any(call in self._in_flight for call in calls)

    def calls_of(self, work: dist.Work) -> list[Call]:
        address = private_torch.address_of(work)
        return self._recent.get(address) or self._old.get(address, [])

    def take(self, work: dist.Work) -> list[Call]:
        address = private_torch.address_of(work)
        return self._recent.pop(address, None) or self._old.pop(address, [])

    def add_results(self, call: Call, tensors: Iterable[torch.Tensor]) -> None:
        """Functional collectives are waited for by their tensors."""
        if len(self._by_storage) > WINDOW:
            self._by_storage.clear()
        for address in map(storage_address, tensors):
            # A wait for a flat buffer is one for all the calls on its parts.
            calls = [each for each in self._by_storage.get(address, ()) if each in self._in_flight]
            self._by_storage[address] = [*calls[-WINDOW:], call]

    def take_by_results(self, tensors: Iterable[torch.Tensor]) -> list[Call]:
        found = (self._by_storage.pop(address, ()) for address in map(storage_address, tensors))
        return list(dict.fromkeys(call for calls in found for call in calls))


class Batches:
    def __init__(self) -> None:
        self._held_back: dict[dist.ProcessGroup, list[Call]] = {}
        # By thread, for the one operator that makes a whole batch in C++.
        self._functional: dict[int, list[Call]] = {}

    def start(self, proceed: Callable[[], Any], group: dist.ProcessGroup, *_: object) -> None:
        __tracebackhide__ = True
        proceed()
        self._held_back[group] = []

    def end(self, group: dist.ProcessGroup) -> list[Call]:
        return self._held_back.pop(group, [])

    def run_functional(self, proceed: Callable[[], Any]) -> tuple[Any, list[Call]]:
        __tracebackhide__ = True
        calls = self._functional[threading.get_ident()] = []
        try:
            return proceed(), calls
        finally:
            del self._functional[threading.get_ident()]

    def open_for(self, group: dist.ProcessGroup) -> list[Call] | None:
        """The calls so far of the batch that this thread's next call in a group would join."""
        return self._held_back.get(group, self._functional.get(threading.get_ident()))

    def holds_back(self, group: dist.ProcessGroup) -> bool:
        """Whether a call then gives no work, or one that stands for nothing."""
        return group in self._held_back

    def forget(self) -> None:
        self._held_back.clear()
