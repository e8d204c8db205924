"""Watches the tensors of an asynchronous call, from its launch until the test knows of its end.

A call is in flight until then however soon the backend is done, so luck hides no race.

Of the simulated backend's calls this only keeps count: the device watches those (streams.py).

A read goes unseen in a checkpoint's recomputation, and in another branch of the backward pass that
started the call. Indexing by a tensor or a mask is seen only if the whole indexed tensor is in
flight.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from pytest_distparallel.comms import callers, order, reachability, tensor_access, waits
from pytest_distparallel.comms.describe import Buffers
from pytest_distparallel.comms.events import Listener
from pytest_distparallel.comms.ledger import Call
from pytest_distparallel.comms.regions import Region
from pytest_distparallel.comms.tensor_access import Access
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.originals import os, threading, weakref
from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.protocol.calls import WINDOW, Race, RaceRule

_RULES = {"read-before-wait", "changed-in-flight", "never-waited"}


@dataclass
class _Claim:
    # Weak, so that the tensors die as they would without us.
    storage: weakref.ref[torch.UntypedStorage]
    address: int
    region: Region
    is_filled: bool
    # Of an input. It shows a change that no operator on this thread made.
    checksum: int | None = None

    @classmethod
    def on(cls, tensor: torch.Tensor, is_filled: bool) -> _Claim:
        storage, address = tensor.untyped_storage(), tensor_access.storage_address(tensor)
        return cls(weakref.ref(storage), address, Region.of(tensor), is_filled)

    def meets(self, other: _Claim) -> bool:
        return self.address == other.address and self.region.overlaps(other.region)

    def sum_now(self) -> int | None:
        storage = self.storage()
        return None if storage is None else self.region.checksum(storage)


@dataclass(eq=False)
class _Pending:
    call: Call
    claims: Sequence[_Claim]
    has_callback: bool = False

    def is_over_after(self, call: Call) -> bool:
        is_later = call.operation.batch > self.call.operation.batch
        return is_later and order.ends_after(call.slot, self.call.slot)

    def is_over_before(self, call: Call) -> bool:
        is_later = call.operation.batch > self.call.operation.batch
        return is_later and order.starts_after(call.slot, self.call.slot)


class _Thread(threading.local):
    is_in_group_call = False
    # In a future's callback: the calls that are over for it, if not for the test.
    knows: Collection[_Pending] = ()


class PendingCalls(Listener):
    """The calls that are in flight, each with the memory that it reads and fills."""

    def __init__(self, report: Callable[[Race], None], is_strict: bool) -> None:
        self._report, self._is_strict = report, is_strict
        self._lock = threading.RLock()
        self._pending: dict[Call, _Pending] = {}
        self._by_storage: dict[int, dict[_Pending, None]] = {}
        # In each lane, the number of the last call that was waited for.
        self._last_waited: dict[str, int] = {}
        self._is_wanted, self._launched = True, 0
        self._thread = _Thread()
        self.watch = tensor_access.AccessWatch(self._touch)
        self._later_nodes = tensor_access.LaterNodes(self._adjust_watch)

    def install(self) -> None:
        waits.intercept_group_calls(self._call_from_python)
        tensor_access.after_each_backward_pass(self._after_backward_pass)
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def work_began(self, allow: Collection[str]) -> None:
        wanted = _RULES if self._is_strict else _RULES - {"never-waited"}
        self._is_wanted = not wanted.issubset(allow)

    def __contains__(self, call: object) -> bool:
        return call in self._pending

    def _leave_to_parent(self) -> None:
        self._lock, self._pending, self._by_storage = threading.RLock(), {}, {}
        self.watch.switch(on=False)

    def _after_backward_pass(self) -> None:
        if not private_torch.is_in_backward_pass():
            self._later_nodes.forget()
        self._adjust_watch()

    def _call_from_python(self, proceed: Callable[[], Any], *_: object) -> Any:
        __tracebackhide__ = True
        self._thread.is_in_group_call = True
        try:
            return proceed()
        finally:
            self._thread.is_in_group_call = False
            # Only here, as the dispatcher may put a thread's keys back when an operator returns.
            self._adjust_watch()

    def call_recorded(self, call: Call, buffers: Buffers) -> None:
        """Its tensors may be another call's."""
        if self._by_storage:
            accesses = [(tensor, True, False) for tensor in buffers.outputs]
            written = set(map(id, buffers.outputs))
            accesses += [(t, False, False) for t in buffers.inputs if id(t) not in written]
            self._touch(call.operation.name, accesses, call)

    def call_launched(self, call: Call, buffers: Buffers) -> None:
        operation = call.operation
        if operation.blocks or operation.name == "monitored_barrier" or not self._is_wanted:
            return
        way_in = PendingCalls._call_from_python.__code__
        if not (self._thread.is_in_group_call and callers.must_wait_itself(way_in)):
            return
        is_alone = len(operation.members) < 2 and not self._is_strict
        with private_torch.unobserved():
            claims = [] if call.slot.is_simulated else _claims_on(buffers, is_alone)
        entry = _Pending(call, claims)
        with self._lock:
            self._pending[call] = entry
            for claim in claims:
                self._by_storage.setdefault(claim.address, {})[entry] = None
            self._launched += 1
            if self._launched % WINDOW == 0:
                self._drop_the_abandoned()

    def _drop_the_abandoned(self) -> None:
        """A call whose tensors are gone can race with nothing, and a long run may make millions.

        The oldest stay to be reported as never waited for, and the latest may yet get their waits.
        """
        for entry in list(self._pending.values())[WINDOW:-WINDOW]:
            if all(claim.storage() is None for claim in entry.claims):
                self._release(self._pending.pop(entry.call))

    def calls_awaited(self, calls: Sequence[Call]) -> None:
        if self._pending:
            self._last_waited |= {call.operation.lane: call.operation.number for call in calls}
            self._end(f for f in self._behind(calls) if f not in self._thread.knows)

    def device_awaited(self) -> None:
        self._end(f for f in list(self._pending.values()) if f.call.slot.is_on_device)

    def calling_back(
        self, calls: Sequence[Call], callback: Callable[[Any], Any]
    ) -> Callable[[Any], Any]:
        """A callback may use the tensors. One that could tell the test so is taken to."""
        if not (entries := self._behind(calls)):
            return callback
        for entry in entries:
            self._compare(entry)
            entry.has_callback = True
        own = {claim.address for entry in entries for claim in entry.claims}
        can_tell = reachability.can_signal(
            callback, lambda t: tensor_access.storage_address(t) in own
        )

        def run(future: Any) -> Any:
            __tracebackhide__ = True
            if can_tell:
                self._end(entries)
            before = self._thread.knows
            self._thread.knows = (*before, *entries)
            try:
                return callback(future)
            finally:
                self._thread.knows = before

        private_torch.hide_from_compiler(run, with_callees=False)
        return run

    def work_ended(self, is_clean: bool) -> None:
        """At the end of a test. One that broke off has a reason not to have waited."""
        entries = list(self._pending.values())
        for entry in entries:
            if is_clean and self._is_strict and not entry.has_callback:
                self._report(Race("never-waited", entry.call.operation))
        self._pending, self._by_storage, self._last_waited = {}, {}, {}
        self._later_nodes.forget()
        self._adjust_watch()

    def _behind(self, calls: Sequence[Call]) -> list[_Pending]:
        entries = [entry for call in calls if (entry := self._pending.get(call))]
        # On gloo most calls order nothing, and a test may have thousands in flight.
        if ordering := [call for call in calls if call.slot.queue or call.slot.is_barrier]:
            last = max(call.operation.batch for call in ordering)
            with self._lock:
                earlier = list(
                    takewhile(lambda f: f.call.operation.batch < last, self._pending.values())
                )
            entries += [entry for entry in earlier if any(map(entry.is_over_after, ordering))]
        return entries

    def _end(self, entries: Iterable[_Pending]) -> None:
        for entry in list(entries):
            with self._lock:
                if self._pending.pop(entry.call, None):
                    self._release(entry)
            self._compare(entry)
        self._adjust_watch()

    def _release(self, entry: _Pending) -> None:
        for address in {claim.address for claim in entry.claims}:
            self._by_storage.get(address, {}).pop(entry, None)
            if not self._by_storage.get(address):
                self._by_storage.pop(address, None)

    def _compare(self, entry: _Pending) -> None:
        for claim in entry.claims:
            before, claim.checksum = claim.checksum, None
            if before is not None and claim.sum_now() not in (None, before):
                operation = entry.call.operation
                self._report(Race("changed-in-flight", operation, site=callers.users_line()))

    def _adjust_watch(self) -> None:
        self.watch.switch(on=bool(self._by_storage))
        if self._by_storage:
            # The engine gives each node the keys that the backward pass began with.
            self._later_nodes.follow()

    def _touch(self, action: str, accesses: Sequence[Access], by: Call | None = None) -> None:
        for tensor, is_written, picks in accesses:
            address = tensor_access.storage_address(tensor)
            if address not in self._by_storage:
                continue
            with private_torch.unobserved():
                claims = self._claims_at(tensor, address, is_written, picks)
            for entry, claim in claims:
                if is_written:
                    claim.checksum = None
                if not (by and entry.is_over_before(by)):
                    rule: RaceRule = "changed-in-flight" if is_written else "read-before-wait"
                    made, site = entry.call.operation, callers.users_line()
                    is_overtaken = self._last_waited.get(made.lane, 0) > made.number
                    self._report(Race(rule, made, action, site, is_overtaken=is_overtaken))

    def _claims_at(
        self, tensor: torch.Tensor, address: int, is_written: bool, picks: bool
    ) -> list[tuple[_Pending, _Claim]]:
        if not _has_memory(tensor):
            return []
        region, storage = Region.of(tensor), tensor.untyped_storage()
        return [
            (entry, claim)
            for entry in list(self._by_storage.get(address, ()))
            if entry not in self._thread.knows
            for claim in entry.claims
            if claim.storage() is storage and (is_written or claim.is_filled)
            if (claim.region.contains if picks else claim.region.overlaps)(region)
        ]


def _has_memory(tensor: torch.Tensor) -> bool:
    return tensor_access.has_own_memory(tensor) and torch.numel(tensor) > 0


def _claims_on(buffers: Buffers, is_alone: bool) -> list[_Claim]:
    """In a group of one, what is both input and output keeps its values."""
    inputs, outputs = (
        [t for t in ts if _has_memory(t)] for ts in (buffers.inputs, buffers.outputs)
    )
    if is_alone and list(map(id, inputs)) == list(map(id, outputs)):
        return []
    filled = [_Claim.on(tensor, True) for tensor in outputs]
    read = [_Claim.on(tensor, False) for tensor in inputs]
    for own in (_Claim.on(t, False) for t in buffers.in_own_place() if _has_memory(t)):
        filled = [
            replace(claim, region=part)
            for claim in filled
            for part in (claim.region.without(own.region) if claim.meets(own) else [claim.region])
        ]
    for claim in read:
        if not any(map(claim.meets, filled)):
            claim.checksum = claim.sum_now()
    return [*filled, *read]
