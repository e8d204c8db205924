"""Lets a rank outlive an adopted worker's `os._exit`, for long enough to report."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import pytest


@contextlib.contextmanager
def before_sudden_exit(intervene: Callable[[int], None]) -> Iterator[None]:
    """`os._exit(status)` first calls `intervene(status)`, which may raise."""
    leave = os._exit

    def _exit(status: int) -> NoReturn:
        __tracebackhide__ = True
        intervene(status)
        leave(status)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "_exit", _exit)
        yield


def skip_clean_up() -> None:
    """The rank's own end then waits for no thread and calls no exit handler, like `os._exit`."""
    atexit._clear()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread._daemonic = True  # type: ignore[attr-defined]
