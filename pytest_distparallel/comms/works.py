"""Knows which calls a wait is for, by its work or by its tensors."""

from __future__ import annotations

from collections.abc import Container, Iterable

from pytest_distparallel.comms.ledger import WINDOW, Call
from pytest_distparallel.comms.tensor_access import storage_address
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.torch_originals import dist, torch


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
            if any(call in self._in_flight for call in oldest):
                self._old[address] = oldest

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
