"""The controller interrupts a rank with SIGINT, which must reach its work and nothing else."""

from __future__ import annotations

import contextlib
import traceback
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from pytest_distparallel.compat.originals import os, signal
from pytest_distparallel.protocol import lifetime


class CutShort(Exception):
    """Ends one fixture's teardown. KeyboardInterrupt would make pytest forget all the others."""


_cuts: list[CutShort] = []


class Interruptible:
    """A context outside which SIGINT does nothing, as the work that it was meant for has ended."""

    def __init__(self) -> None:
        self._handler: Any = signal.default_int_handler
        self.shut()

    def __enter__(self) -> None:
        signal.signal(signal.SIGINT, self._handler)

    def __exit__(self, *_: object) -> None:
        # A wider fixture may have set a handler of its own.
        self._handler = self.shut() or signal.default_int_handler

    def shut(self) -> Any:
        # Children would inherit SIG_IGN.
        return signal.signal(signal.SIGINT, _do_nothing)


@contextlib.contextmanager
def tearing_down() -> Iterator[None]:
    """A teardown goes on, unless `cut_teardown` is called."""
    __tracebackhide__ = True
    _replace(signal.default_int_handler, _cut_short)
    try:
        yield
    finally:
        _replace(_cut_short, signal.default_int_handler)
        _cuts.clear()


def skipped_by(interrupt: BaseException, item: object) -> list[Callable[[], object]]:
    """unittest does not tear down after an interrupt, as it would have once the peer had gone."""
    if not isinstance(case := getattr(item, "instance", None), unittest.TestCase):
        return []
    body = getattr(getattr(item, "function", None), "__code__", None)
    is_in_body = any(f.f_code is body for f, _ in traceback.walk_tb(interrupt.__traceback__))
    return [case.tearDown, case.doCleanups] if is_in_body else [case.doCleanups]


def cut_teardown() -> None:
    """From another thread."""
    if signal.getsignal(signal.SIGINT) is _cut_short:
        _cuts.append(CutShort("the controller has stopped waiting for this teardown"))
        lifetime.signal_main_thread(os.getpid(), signal.SIGINT)


def _replace(handler: Any, by: Any) -> None:
    if signal.getsignal(signal.SIGINT) is handler:
        signal.signal(signal.SIGINT, by)


def _cut_short(*_: object) -> None:
    __tracebackhide__ = True
    if _cuts:
        raise _cuts.pop()


def _do_nothing(*_: object) -> None:
    pass
