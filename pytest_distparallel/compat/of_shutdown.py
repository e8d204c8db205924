"""The private names, of Python and of the C library, with which a rank ends as Python does."""

from __future__ import annotations

import atexit
import ctypes
import logging
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

from pytest_distparallel.compat import of_collection

_libc = ctypes.CDLL(None)
_finalize: Any = weakref.finalize
_call_finalizer = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_CallFinalizer", ctypes.pythonapi)
)


def restart_exit_handlers() -> None:
    """Leave only the standard library's, each of which it registers once in a process."""
    atexit._clear()
    atexit.register(logging.shutdown)
    if util := sys.modules.get("multiprocessing.util"):
        atexit.register(util._exit_function)
    _finalize._registered_with_atexit = False


def is_standard_handler(function: object) -> bool:
    modules = ("logging", "multiprocessing.util", "weakref")
    return isinstance(function, weakref.finalize) or getattr(function, "__module__", "") in modules


def removes_a_temporary_folder(function: object) -> bool:
    return isinstance(getattr(function, "__self__", None), tempfile.TemporaryDirectory)


def finalizers() -> list[Any]:
    """Every `weakref.finalize` that has yet to be called."""
    return list(_finalize._registry)


def join_threads() -> None:
    """Executors stop their idle workers here."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def finalise(objects: Iterable[object]) -> None:
    """Call each one's `__del__`, which is then never called again."""
    for each in objects:
        _call_finalizer(ctypes.py_object(each))


def empty(module: ModuleType) -> None:
    """As Python does last of all, so that native objects among its globals are destroyed."""
    names: Any = of_collection.namespace_of(module)
    for name in reversed([name for name in names if name != "__builtins__"]):
        names[name] = None


def report_late_errors_to(hook: Callable[[Any], None]) -> None:
    """Those of exit handlers and finalizers. Python would have stopped the daemon threads."""
    sys.unraisablehook, threading.excepthook = hook, lambda _: None


def finalise_everything(status: int) -> NoReturn:
    """Python's own way out, from wherever the stack is."""
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError("Py_Exit has returned")


def flush_native_files() -> None:
    _libc.fflush(None)
