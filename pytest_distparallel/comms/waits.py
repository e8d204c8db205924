"""Observes waits on works, stores and devices."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import timedelta
from types import FunctionType
from typing import Any

import torch as real_torch

from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.events import Events
from pytest_distparallel.comms.ledger import Ledger
from pytest_distparallel.compat.originals import functools
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_torch import (
    hide_from_compiler,
    intercept_method,
    native_synchronizers,
)
from pytest_distparallel.compat.torch_originals import dist
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import WINDOW, Operation

_WAITS = Patch(
    Where.CHECKS,
    "`Work.wait`, `is_completed`, `synchronize` and `get_future`; `Store`'s reads and writes; the "
    "device's `synchronize`; `ProcessGroup`'s collectives, transfers and batches",
    "To see what a rank waits for, and which calls run together",
)

Observer = Callable[..., Any]

STORE_READS = ("get", "multi_get", "wait")
STORE_WRITES = ("set", "multi_set", "add", "append", "compare_set", "queue_push")
_RETURNS_WORK = re.compile(r"\) -> [\w:.]*\bWork\b")


def intercept_stores(read: Observer, write: Observer) -> None:
    """Call `read(name, proceed, store, keys, ...)` and `write(proceed, store, keys, ...)`."""
    for name in STORE_READS:
        intercept_method(_WAITS, dist.Store, name, functools.partial(read, name))
    for name in STORE_WRITES:
        intercept_method(_WAITS, dist.Store, name, write)


def innermost_store(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def is_torchs_own(store: Any) -> bool:
    """Any other kind of store may have writers that we know nothing of."""
    return type(innermost_store(store)) in (dist.TCPStore, dist.FileStore, dist.HashStore)


def intercept_group_calls(observer: Observer) -> None:
    """Call `observer(proceed, group, ...)` for each call whose work goes to Python."""
    for name in group_calls():
        intercept_method(_WAITS, dist.ProcessGroup, name, observer)


def group_calls() -> list[str]:
    """The methods of a process group that return a work, by the signatures that pybind11 writes.

    One that somebody has wrapped may have lost its signature.
    """
    return [
        name
        for name, method in vars(dist.ProcessGroup).items()
        if _RETURNS_WORK.search(method.__doc__ or "") or isinstance(method, FunctionType)
    ]


def intercept_completion(poll: Observer, order: Observer) -> None:
    """Call `poll(proceed, work)` and `order(proceed, work)`: waits by other names."""
    intercept_method(_WAITS, dist.Work, "is_completed", poll)
    for name in ("synchronize", "block_current_stream"):
        if hasattr(dist.Work, name):
            intercept_method(_WAITS, dist.Work, name, order)


def after_each_synchronize(device_type: str, observer: Callable[[], None]) -> None:
    """Of the whole device. In `torch._C` if that has it, as a name may have been imported."""
    places, module = native_synchronizers(device_type), real_torch.get_device_module(device_type)
    if len(places) < 2 and module.synchronize is not real_torch.accelerator.synchronize:
        places.append((module, "synchronize"))
    for owner, name in places:
        _WAITS.set(owner, name, _followed_by(getattr(owner, name), observer))


def _followed_by(function: Callable[..., Any], observer: Callable[[], None]) -> Observer:
    @functools.wraps(function)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        result = function(*arguments, **keywords)
        observer()
        return result

    hide_from_compiler(observed)
    return observed


# That of the innermost frame of a thread which waits in such a synchronize.
SYNCHRONIZE_CODE = _followed_by(id, lambda: None).__code__


def intercept_batches(start: Callable[..., Any], end: Callable[..., Any]) -> None:
    """Call `start(proceed, group, ...)` as a backend is to hold its calls back, and `end` after."""
    intercept_method(_WAITS, dist.ProcessGroup, "_start_coalescing", start)
    intercept_method(_WAITS, dist.ProcessGroup, "_end_coalescing", end)


def intercept_wait(observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, work, timeout)` for each wait. The timeout may be left out."""
    intercept_method(_WAITS, dist.Work, "wait", observer)


def intercept_futures(observer: Callable[[Callable[[], Any], dist.Work], Any]) -> None:
    """Call `observer(proceed, work)` when a work is asked for a future."""
    for name in ("get_future", "get_future_result"):
        intercept_method(_WAITS, dist.Work, name, observer)


class Stores:
    def __init__(self, ledger: Ledger, callers: Callers, size: int, events: Events) -> None:
        self._ledger, self._callers, self._everyone = ledger, callers, list(range(size))
        self._events = events

    def install(self) -> None:
        intercept_stores(self._read, self._write)

    def _write(self, proceed: Callable[[], Any], _store: object, keys: Any = (), *_: object) -> Any:
        __tracebackhide__ = True
        written, names = self._ledger.keys, _listed(keys)
        if written is not None:
            written.update(names)
            if len(written) > WINDOW:
                self._ledger.keys = None
        result = proceed()
        if names:
            fields: dict[str, Any] = self._callers.trace().fields()
            fields |= {"data": names[0], "signature": ""}
            self._events.peers_freed(
                Operation(0, "a store's write", "", (), lanes.STORE, 0, **fields)
            )
        return result

    def _read(
        self, name: str, proceed: Callable[[], Any], store: Any, keys: Any = (), *rest: object
    ) -> Any:
        __tracebackhide__ = True
        if not _listed(keys) or not is_torchs_own(store):
            return proceed()
        timeout = next((each for each in rest if isinstance(each, timedelta)), store.timeout)
        seconds = timeout.total_seconds() or None
        self._events.timeout_given(seconds)
        fields = {"name": f"store.{name}", "lane": lanes.STORE, "members": self._everyone}
        fields |= self._callers.trace().fields()
        calls = [
            self._ledger.aside(fields | {"data": key}, timeout=lambda: seconds)
            for key in _listed(keys)[:WINDOW]
        ]
        return self._ledger.block_on(calls, proceed, is_wait=True)


def _listed(keys: object) -> list[str]:
    """torch refuses whatever else it is given."""
    given = keys if isinstance(keys, list | tuple) else [keys]
    return [
        key.decode(errors="replace") if isinstance(key, bytes) else key
        for key in given
        if isinstance(key, str | bytes)
    ]
