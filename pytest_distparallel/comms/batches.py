"""The batches that are being put together, whose calls run at once and not one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_distparallel.comms.ledger import Call
from pytest_distparallel.compat.originals import threading
from pytest_distparallel.compat.torch_originals import dist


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

    def run_functional(self, proceed: Callable[[], Any], _: object) -> Any:
        __tracebackhide__ = True
        self._functional[threading.get_ident()] = []
        try:
            return proceed()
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
