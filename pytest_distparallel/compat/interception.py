"""Patches that several features share: of imports, `os._exit`, ctypes' look-ups and tracebacks."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Container
from types import FrameType, ModuleType
from typing import Any, NoReturn

from pytest_distparallel.compat.patches import Patch, Undo, Where
from pytest_distparallel.compat.private_python import exit_at_once

_IMPORTS = Patch(
    Where.RANK,
    "importlib's lock around an import; with `--dist-adopt`, or until torch loads in a run "
    "that expects ranks, in the pytest process too",
    "To keep what a module sets as it loads, and to patch a library as soon as it has loaded",
)
_SYMBOLS = Patch(
    Where.PYTEST,
    "ctypes' look-up of `getenv` and `atexit`, during collection and on ranks",
    "To notice what native code reads and registers",
)
_EXIT = Patch(Where.RANK, "`os._exit`", "A rank first leaves its stack, or reports a failure")

_FRAMES = Patch(
    Where.WATCHING,
    "The traceback of an error in a call",
    "It is as it would be unwatched, without our frames",
)

NATIVE_REGISTRATIONS = ("atexit", "on_exit", "__cxa_atexit")

Listener = Callable[[str], None]
_import_listeners: list[tuple[Listener | None, Listener | None]] = []
_locks: list[Undo] = []


def watch_imports(begin: Listener | None = None, end: Listener | None = None) -> Undo:
    """Call `begin(name)` before each attempt to load a module, and `end(name)` after it.

    The lock around an import is the one place that adds no frame to the module's stack, where it
    would misdirect the module's warnings, and no finder to `sys.meta_path`.
    """
    if not _import_listeners:
        machinery = importlib.import_module("importlib._bootstrap")
        # From Python 3.15, the second is for modules within a package.
        for name in vars(machinery).keys() & {"_ModuleLockManager", "_HierarchicalLockManager"}:
            _locks.append(_IMPORTS.set(machinery, name, _watched(getattr(machinery, name))))
    _import_listeners.append((begin, end))

    def stop() -> None:
        _import_listeners.remove((begin, end))
        while _locks and not _import_listeners:
            _locks.pop()()

    return _IMPORTS.undone_by(stop)


def _watched(lock_for: Any) -> type:
    modules = sys.modules

    class WatchedLock:
        def __init__(self, name: str) -> None:
            self._name, self._lock = name, lock_for(name)

        def __enter__(self) -> None:
            self._listeners = [] if self._name in modules else list(_import_listeners)
            for begin, _ in reversed(self._listeners):
                if begin:
                    begin(self._name)
            self._lock.__enter__()

        def __exit__(self, *error: object) -> None:
            self._lock.__exit__(*error)
            for _, end in self._listeners:
                if end:
                    end(self._name)

    return WatchedLock


def once_imported(name: str, then: Callable[[ModuleType], None]) -> Undo:
    """Call `then(module)` now if it has loaded, and whenever it loads anew."""
    modules, seen = sys.modules, [None]

    def end(loaded: str) -> None:
        module: Any = modules.get(name) if loaded == name else None
        if module is not None and module is not seen[0]:
            seen[0] = module
            then(module)

    end(name)
    return watch_imports(end=end)


def watch_symbols(names: Container[str], found: Callable[[FrameType], None]) -> Undo:
    """Call `found(caller)` when ctypes is asked for such a function."""
    original, is_on = ctypes.CDLL.__getitem__, [True]

    def find(library: ctypes.CDLL, name: Any) -> Any:
        if is_on and name in names:
            # Several watches may be on.
            stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            found(next(frame for frame in stack if frame.f_code is not find.__code__))
        return original(library, name)

    put_back = _SYMBOLS.set(ctypes.CDLL, "__getitem__", find)

    def stop() -> None:
        is_on.clear()
        put_back()

    return _SYMBOLS.undone_by(stop)


_OURS = __file__.rsplit(os.sep, 2)[0] + os.sep
_hiding: dict[str, bool] = {}


def hide_frames() -> Undo:
    """For a process that prints its own tracebacks. pytest would leave ours out."""
    return _FRAMES.set_item(_hiding, "is_on", True)


def leave_no_frames(error: BaseException) -> None:
    """Just before a bare `raise`, which adds none."""
    if not _hiding:
        return
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        code = each.tb_frame.f_code
        # torch has a frame of its own for our kernels' way on.
        if not (code.co_filename.startswith(_OURS) or code.co_name == "redispatch"):
            each.tb_next, entry = entry, each
    error.__traceback__ = entry


def intercept_exit(last_words: Callable[[int], None]) -> None:
    """`os._exit(status)` then calls `last_words(status)`, and no earlier ones."""
    _EXIT.set(os, "_exit", _exit_after(last_words, exit_at_once))


def before_sudden_exit(intervene: Callable[[int], None]) -> Undo:
    """`os._exit(status)` first calls `intervene(status)`, which may raise."""
    return _EXIT.set(os, "_exit", _exit_after(intervene, os._exit))


def _exit_after(
    intervene: Callable[[int], None], leave: Callable[[int], NoReturn]
) -> Callable[[int], NoReturn]:
    def _exit(status: int) -> NoReturn:
        __tracebackhide__ = True
        intervene(status)
        leave(status)

    return _exit
