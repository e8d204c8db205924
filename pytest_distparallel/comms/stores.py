"""Observes what a rank writes to stores, and the keys that it waits for."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from pytest_distparallel.comms import waits
from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.ledger import WINDOW, Ledger
from pytest_distparallel.protocol import lanes


class Stores:
    def __init__(self, ledger: Ledger, callers: Callers, size: int) -> None:
        self._ledger, self._callers, self._everyone = ledger, callers, list(range(size))

    def install(self) -> None:
        waits.intercept_stores(self._read, self._write)

    def _write(self, proceed: Callable[[], Any], _store: object, keys: Any = (), *_: object) -> Any:
        __tracebackhide__ = True
        written = self._ledger.keys
        if written is not None:
            written.update(_listed(keys))
            if len(written) > WINDOW:
                self._ledger.keys = None
        return proceed()

    def _read(
        self, name: str, proceed: Callable[[], Any], store: Any, keys: Any = (), *rest: object
    ) -> Any:
        __tracebackhide__ = True
        if not _listed(keys) or not waits.is_torchs_own(store):
            return proceed()
        timeout = next((each for each in rest if isinstance(each, timedelta)), store.timeout)
        seconds = timeout.total_seconds() or None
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
