"""Finds two threads that use one group in no order, by catching both at its door at once.

A thread is held before its call for as long as another might be on its way to one. If that other
arrives, neither waited for the first, whatever means threads have of taking turns.

Patching locks and queues instead would raise a false alarm for each kind that it left out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from threading import Thread
from typing import Any

from pytest_distparallel.comms import callers, threads
from pytest_distparallel.comms.describe import Group
from pytest_distparallel.comms.events import Listener
from pytest_distparallel.comms.ledger import Ledger
from pytest_distparallel.compat import originals, private_python
from pytest_distparallel.compat.originals import threading, time, weakref
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.protocol.calls import Operation, Race

_THREADS = Patch(
    Where.CHECKS, "`Thread.start`, at `--dist-checks=all`", "To name the line that started a thread"
)

# Seconds in which the other thread sleeps or has a core, so that a machine's load changes nothing.
_PATIENCE_OF_A_THREAD, _PATIENCE_OF_A_TEST = 0.5, 2.0
_STEP = 0.001
_HEAD_START = 0.05


class ThreadOrder(Listener):
    def __init__(self, ledger: Ledger, report: Callable[[Race], None]) -> None:
        self._ledger, self._report = ledger, report
        self._main, self._lock = threading.main_thread(), threading.RLock()
        self._held: dict[int | None, Operation] = {}
        # The CPU time of each thread when it was last seen.
        self._seen: weakref.WeakKeyDictionary[Thread, float] = weakref.WeakKeyDictionary()
        # How long the main thread has waited for each other one since that last made a call.
        self._waited_for: weakref.WeakKeyDictionary[Thread, float] = weakref.WeakKeyDictionary()
        self.work_began(())

    def install(self) -> None:
        before_each_thread(callers.note_origin)

    def work_began(self, allow: Collection[str]) -> None:
        self._patience = _PATIENCE_OF_A_TEST
        self._is_wanted = "thread-order" not in allow
        # How long each other thread has been held in this test.
        self._held_for: weakref.WeakKeyDictionary[Thread, float] = weakref.WeakKeyDictionary()

    def call_described(self, group: Group, fields: Mapping[str, Any]) -> None:
        if len(group.members) > 1 and self._is_wanted and private_python.count_threads() > 1:
            self._arrive(Operation(0, number=0, **fields))

    def _arrive(self, call: Operation) -> None:
        # A backend's own thread, which runs a future's callback, is in an order that we cannot see.
        if (me := private_python.listed_thread(callers.acting_for())) is None:
            return
        self._waited_for.pop(me, None)
        with self._lock:
            rival, self._held[me.ident] = self._rival_of(call), call
        try:
            if rival:
                self._is_wanted = False
                self._report(Race("thread-order", call, rival=rival))
            self._hold(me)
        finally:
            del self._held[me.ident]
        if not self._is_wanted and me is not self._main:
            # So that all ranks take one order, and the test gets to its end.
            time.sleep(_HEAD_START)

    def _rival_of(self, call: Operation) -> Operation | None:
        awaited = [
            each.operation for calls in list(self._ledger.awaited.values()) for each in calls
        ]
        # Nor can a thread know that another has begun a call which has yet to return.
        rivals = [*self._held.values(), *(each for each in awaited if each.blocks)]
        return next((r for r in rivals if r.lane == call.lane and r.thread != call.thread), None)

    def _hold(self, me: Thread) -> None:
        slept = 0.0
        while self._is_wanted and self._patience > 0:
            if self._held_for.get(me, 0) >= _PATIENCE_OF_A_THREAD:
                return
            if not (coming := self._coming(me, slept)):
                return
            self._patience -= max(coming.values())
            if me is self._main:
                for thread, spent in coming.items():
                    self._waited_for[thread] = self._waited_for.get(thread, 0) + spent
            else:
                self._held_for[me] = self._held_for.get(me, 0) + max(coming.values())
            time.sleep(slept := _STEP)

    def _coming(self, me: Thread, slept: float) -> dict[Thread, float]:
        """The threads that may be on their way, each with the time that it has just had."""
        coming = {}
        for ident, place in threads.places().items():
            if (thread := private_python.listed_thread(ident)) is None or thread is me:
                continue
            if me is self._main and self._waited_for.get(thread, 0) >= _PATIENCE_OF_A_THREAD:
                continue
            before, self._seen[thread] = self._seen.get(thread), threads.cpu_time(thread)
            used, is_asleep = self._seen[thread] - (before or 0), threads.is_asleep(ident)
            # The main thread goes first, since it is the likelier to have more calls to make.
            is_in_a_call = thread is not self._main and ident in self._ledger.awaited
            is_held = thread is not self._main and ident in self._held
            is_waiting = place.is_waiting or place.is_idle or is_in_a_call
            if not (is_held or (is_waiting and is_asleep and before is not None and not used)):
                coming[thread] = slept and (slept if is_asleep else min(used, 10 * slept))
        return coming


def before_each_thread(observer: Callable[[threading.Thread], None]) -> None:
    start = threading.Thread.start

    @originals.functools.wraps(start)
    def observed(thread: threading.Thread) -> None:
        __tracebackhide__ = True
        observer(thread)
        start(thread)

    _THREADS.set(threading.Thread, "start", observed)
