"""The patches that show where one thread hands over to another."""

from __future__ import annotations

import concurrent.futures._base as futures
import concurrent.futures.thread as executors
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch

from pytest_distparallel.internals.of_python import frame_at
from pytest_distparallel.internals.originals import functools


class Clocks(Protocol):
    def now(self) -> Any:
        """What the calling thread knows to have happened."""

    def learn(self, known: Any) -> None: ...

    def give(self, medium: object) -> None:
        """Leave with an object what the calling thread knows."""

    def take(self, medium: object) -> None: ...

    def launch(self, task: object) -> None:
        """The same as `give`, for a thread or an executor's task that is about to be started."""

    def run(self, task: object) -> None:
        """The same as `take`, for a thread that takes up such a task."""

    def forget(self) -> None:
        """What the calling thread knows, it knows by chance."""


# Before these, a thread gives. A lock is not among them: ranks may get it in different orders.
_GIVING: tuple[tuple[Any, str], ...] = (
    (threading.Event, "set"),
    (threading.Barrier, "wait"),
    (threading.Condition, "notify"),
    (threading.Semaphore, "release"),
    (threading.BoundedSemaphore, "release"),
    (queue.Queue, "task_done"),
    (queue.LifoQueue, "_put"),
    (queue.PriorityQueue, "_put"),
    (futures.Future, "set_result"),
    (futures.Future, "set_exception"),
    (futures.Future, "add_done_callback"),
    (torch.futures.Future, "set_result"),
)
# After these it takes, unless they return False or time out.
_TAKING: tuple[tuple[Any, str], ...] = (
    (threading.Event, "wait"),
    (threading.Event, "is_set"),
    (threading.Barrier, "wait"),
    (queue.Queue, "join"),
    (queue.LifoQueue, "_get"),
    (queue.PriorityQueue, "_get"),
    (futures.Future, "exception"),
    (futures.Future, "done"),
    (futures.Future, "_Future__get_result"),
    (torch.futures.Future, "wait"),
)
# The same, but not where the standard library uses them for its own bookkeeping.
# A semaphore in a `with` is a lock.
_TAKING_FOR_OTHERS: tuple[tuple[Any, str], ...] = (
    (threading.Condition, "__enter__"),
    (threading.Condition, "wait"),
    (threading.Condition, "wait_for"),
    (threading.Semaphore, "acquire"),
)
_HAS_RIVALS = "distparallel has rivals"
_BOOKKEEPERS = ("threading", "queue", "concurrent.futures._base", "concurrent.futures.thread")


def watch_hand_overs(clocks: Clocks) -> None:
    def after_success(medium: object, result: object) -> None:
        if result is not False:
            clocks.take(medium)

    def for_others(medium: object, result: object) -> None:
        if frame_at(2).f_globals.get("__name__") not in _BOOKKEEPERS:
            after_success(medium, result)

    def after_its_end(thread: threading.Thread, _: object) -> None:
        if not is_alive(thread):
            clocks.take(thread)

    def from_those_done(held: Any, _: object) -> None:
        for future in held.futures:
            if future._state == futures.FINISHED:
                clocks.take(future)

    def take_up(task: object) -> None:
        # Which of several workers gets a task is chance, so its earlier tasks order nothing.
        if vars(task).get(_HAS_RIVALS):
            clocks.forget()
        clocks.run(task)

    def hand_in(task: object) -> None:
        vars(task)[_HAS_RIVALS] = getattr(frame_at(2).f_locals.get("self"), "_max_workers", 1) > 1
        clocks.launch(task)

    is_alive = threading.Thread.is_alive
    for owner, name in _GIVING:
        _surround(owner, name, before=clocks.give)
    _surround(threading.Thread, "start", before=clocks.launch)
    _surround(executors._WorkItem, "__init__", before=hand_in)
    _surround(executors._WorkItem, "run", before=take_up)
    _surround(futures.Future, "_invoke_callbacks", before=clocks.take)
    for owner, name in _TAKING:
        _surround(owner, name, after=after_success)
    for owner, name in _TAKING_FOR_OTHERS:
        _surround(owner, name, after=for_others)
    for name in ("join", "is_alive"):
        _surround(threading.Thread, name, after=after_its_end)
    # `concurrent.futures.wait` and `as_completed` look at their futures under this.
    _surround(futures._AcquireFutures, "__enter__", after=from_those_done)
    _watch_queues(clocks)


def _watch_queues(clocks: Clocks) -> None:
    """Each item carries what its sender knew then, and nothing that it learnt later."""

    def marks(line: object) -> deque[Any]:
        return vars(line).setdefault("distparallel marks", deque())

    def learn(line: object, _: object) -> None:
        if marks(line):
            clocks.learn(marks(line).popleft())

    _surround(queue.Queue, "_put", before=lambda line: marks(line).append(clocks.now()))
    _surround(queue.Queue, "_get", after=learn)
    stock: Any = queue.SimpleQueue

    # The stock class is written in C, and takes no patch.
    class SimpleQueue(stock):
        def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
            stock.put(self, (clocks.now(), item))

        def get(self, block: bool = True, timeout: float | None = None) -> object:
            known, item = stock.get(self, block, timeout)
            clocks.learn(known)
            return item

        def put_nowait(self, item: object) -> None:
            self.put(item)

        def get_nowait(self) -> object:
            return self.get(block=False)

    queue.SimpleQueue = SimpleQueue  # type: ignore[misc]


def _surround(
    owner: type,
    name: str,
    before: Callable[[Any], None] = lambda _: None,
    after: Callable[[Any, object], None] = lambda *_: None,
) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def surrounded(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        before(self)
        result = method(self, *arguments, **keywords)
        after(self, result)
        return result

    setattr(owner, name, surrounded)
