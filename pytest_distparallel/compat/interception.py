"""Patches that several features share: of imports, of `os._exit` and of ctypes' look-ups."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any, NoReturn

import pytest

from pytest_distparallel.compat.private_python import exit_at_once


def watch_imports(begin: Callable[[str], None], end: Callable[[], None] = lambda: None) -> None:
    """Call `begin(name)` before each attempt to load a module, and `end()` after it.

    The lock around an import is the one place that adds no frame to the module's stack, where it
    would misdirect the module's warnings, and no finder to `sys.meta_path`.
    """
    machinery: Any = importlib.import_module("importlib._bootstrap")
    # From Python 3.15, the second is for modules within a package.
    for manager in ("_ModuleLockManager", "_HierarchicalLockManager"):
        if hasattr(machinery, manager):
            setattr(machinery, manager, _watched(getattr(machinery, manager), begin, end))


def _watched(lock_for: Any, begin: Callable[[str], None], end: Callable[[], None]) -> type:
    modules = sys.modules

    class WatchedLock:
        def __init__(self, name: str) -> None:
            self._name, self._lock = name, lock_for(name)

        def __enter__(self) -> None:
            self._is_new = self._name not in modules
            if self._is_new:
                begin(self._name)
            self._lock.__enter__()

        def __exit__(self, *error: object) -> None:
            self._lock.__exit__(*error)
            if self._is_new:
                end()

    return WatchedLock


NATIVE_REGISTRATIONS = ("atexit", "on_exit", "__cxa_atexit")


def watch_symbols(names: Container[str], found: Callable[[FrameType], None]) -> Callable[[], None]:
    """Call `found(caller)` when ctypes is asked for such a function. Returns what stops that."""
    original, is_on = ctypes.CDLL.__getitem__, [True]

    def find(library: ctypes.CDLL, name: Any) -> Any:
        if is_on and name in names:
            # Several watches may be on.
            stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            found(next(frame for frame in stack if frame.f_code is not find.__code__))
        return original(library, name)

    def stop() -> None:
        is_on.clear()
        if ctypes.CDLL.__getitem__ is find:
            ctypes.CDLL.__getitem__ = original  # type: ignore[method-assign]

    ctypes.CDLL.__getitem__ = find  # type: ignore[method-assign]
    return stop


def _exit_after(
    intervene: Callable[[int], None], leave: Callable[[int], NoReturn]
) -> Callable[[int], NoReturn]:
    def _exit(status: int) -> NoReturn:
        __tracebackhide__ = True
        intervene(status)
        leave(status)

    return _exit


def intercept_exit(last_words: Callable[[int], None]) -> None:
    """From now on, `os._exit(status)` first calls `last_words(status)`."""
    os._exit = _exit_after(last_words, exit_at_once)  # type: ignore[assignment]


@contextlib.contextmanager
def before_sudden_exit(intervene: Callable[[int], None]) -> Iterator[None]:
    """`os._exit(status)` first calls `intervene(status)`, which may raise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "_exit", _exit_after(intervene, os._exit))
        yield
