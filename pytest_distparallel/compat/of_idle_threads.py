"""Knows the standard library's and debugpy's helper threads when they have nothing to do."""

from __future__ import annotations

import dis
import inspect
import queue
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from pytest_distparallel.compat.originals import functools

_SIMPLE_QUEUE = queue.SimpleQueue
_POOL_HANDLERS = ("_handle_workers", "_handle_tasks", "_handle_results")


def is_idle(innermost: FrameType) -> bool:
    """Whether a thread that sleeps here waits for work which only another thread can give it."""
    for frame in _outwards(innermost):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "_pydevd_bundle.pydevd_daemon_thread":
            # An IDE's helpers run a test's code only while that is paused.
            return True
        if (module, function) == ("logging.handlers", "dequeue"):
            # Another process may send it a record, but that is only logged.
            return True
        if module == "concurrent.futures.process" and function == "wait_result_broken_or_wakeup":
            return not frame.f_locals["self"].pending_work_items
        if module == "multiprocessing.pool" and function in _POOL_HANDLERS:
            return not frame.f_locals["cache"]
    return _waits_on_simple_queue(innermost)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _waits_on_simple_queue(frame: FrameType) -> bool:
    """Its `get` is written in C, so the caller's instruction is all there is to see."""
    match _bare_calls(frame.f_code).get(frame.f_lasti):
        case [name, *attributes, "get"]:
            owner: Any = frame.f_locals.get(name, frame.f_globals.get(name))
            for attribute in attributes:
                owner = inspect.getattr_static(owner, attribute, None)
            return type(owner) is _SIMPLE_QUEUE
    return False


@functools.lru_cache(maxsize=256)
def _bare_calls(code: CodeType) -> dict[int, list[str]]:
    """For each instruction of a call such as `a.b.c()`, its names."""
    calls: dict[int, list[str]] = {}
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        kind, value = instruction.opname, instruction.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            names = names and [*names, value]
        elif kind in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME") or "LOAD_FAST" in kind:
            # Python 3.13 can do two steps in one instruction.
            names = [value[-1] if isinstance(value, tuple) else value]
        elif kind in ("PRECALL", "CALL", "CALL_METHOD") and not instruction.arg:
            calls[instruction.offset] = names
            names = names if kind == "PRECALL" else []
        elif kind != "EXTENDED_ARG":
            names = []
    return calls
