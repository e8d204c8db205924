"""Private names of Python and its standard library, and what a rank patches there."""

from __future__ import annotations

import _thread
import importlib
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from pytest_distparallel.compat import originals
from pytest_distparallel.compat.originals import gc, operator

_WAITING_MODULES = (
    "threading",
    "selectors",
    "multiprocessing.connection",
    "multiprocessing.queues",
)
# Their threads wake by the clock, but never communicate or release a rank that waits.
_HOUSEKEEPERS = ("tqdm._monitor", "torch.utils.data._utils.pin_memory")
_JOIN = getattr(threading.Thread.join, "__code__", None)
_AROUND_A_THREAD = [
    getattr(getattr(threading.Thread, name, None), "__code__", None)
    for name in ("run", "_bootstrap", "_bootstrap_inner")
]

# The frame so many calls up from the caller's.
frame_at = originals.sys._getframe
# Ends the process there and then.
exit_at_once = originals.os._exit

# The dict behind os.environ: going through its mapping methods is far slower.
_variables: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
_listed: dict[int, threading.Thread] = threading._active  # type: ignore[attr-defined]
_unlisted: set[int] = set()


def innermost_frames() -> dict[int, FrameType]:
    """Each thread's, by its ident.

    A caller that stores the result must drop its own thread's entry. That cycle would keep the
    test's locals alive until a garbage collection.
    """
    return tuple(_steps_around(originals.sys._current_frames))[1]


def exception_in_flight(thread: int) -> BaseException | None:
    """The one for which that thread is in an `except`, a `finally` or an `__exit__`."""
    found = tuple(_steps_around(originals.sys._current_exceptions))[1].get(thread)
    # Until Python 3.12 it is the triple of `sys.exc_info`.
    error: BaseException | None = found[1] if isinstance(found, tuple) else found
    return error


def _steps_around(look: Callable[[], object]) -> Iterator[dict[int, Any]]:
    """The second is the look at other threads."""
    call = operator.methodcaller("__call__")
    if not (3, 11) <= originals.sys.version_info < (3, 11, 12):
        return map(call, (dict, look))
    # There, a garbage collection that starts inside the call can deadlock (cpython#106883).
    # No bytecode runs between the steps, so no other thread sees the collector switched off.
    steps = gc.disable, look, gc.enable if gc.isenabled() else gc.disable
    return map(call, steps)


def is_parked(frame: FrameType) -> bool:
    """Whether a thread with this innermost frame matters only if another thread wakes it."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if (module, function) in (("concurrent.futures.thread", "_worker"), ("threading", "_shutdown")):
        return True
    if module not in _WAITING_MODULES:
        return False
    caller: FrameType | None = frame
    while caller is not None and caller.f_globals.get("__name__") in _WAITING_MODULES:
        caller = caller.f_back
    if caller is not None and caller.f_globals.get("__name__") in _HOUSEKEEPERS:
        return True
    waits = ("wait", "join", "_wait_for_tstate_lock") if module == "threading" else ()
    return function in waits and frame.f_locals.get("timeout", 0) in (None, -1)


def is_waiting(frame: FrameType) -> bool:
    """The same, but the wait may have a timeout."""
    return frame.f_globals.get("__name__") in _WAITING_MODULES or is_parked(frame)


def is_joining(innermost: FrameType) -> bool:
    """Whether the thread waits for another to end."""
    return _JOIN in (innermost.f_code, innermost.f_back and innermost.f_back.f_code)


def starts_a_thread(code: CodeType) -> bool:
    """Whether it is of the frames around a thread's own function, after which it only ends."""
    return code in _AROUND_A_THREAD


def count_threads() -> int:
    return len(_listed)


def before_each_thread(observer: Callable[[threading.Thread], None]) -> None:
    start = threading.Thread.start

    @originals.functools.wraps(start)
    def observed(thread: threading.Thread) -> None:
        __tracebackhide__ = True
        observer(thread)
        start(thread)

    threading.Thread.start = observed  # type: ignore[method-assign,assignment]


def start_unlisted_thread(function: Callable[[], None]) -> None:
    """Start a thread that `threading` does not list, trace or wait for."""
    _unlisted.add(_thread.start_new_thread(function, ()))


def stay_unlisted() -> None:
    """`threading` lists any thread that asks who it is, as one does by logging."""
    _listed.pop(originals.threading.get_ident(), None)


def listed_thread(ident: int) -> threading.Thread | None:
    """None for a thread that Python did not start, even if it has since asked who it is."""
    thread = _listed.get(ident)
    return None if isinstance(thread, threading._DummyThread) else thread


def listed_threads() -> set[threading.Thread]:
    return {thread for thread in originals.threading.enumerate() if thread.ident not in _unlisted}


def variables() -> dict[bytes, bytes]:
    return _variables.copy()


def set_variable(name: bytes, value: bytes | None) -> None:
    if value is None:
        originals.os.unsetenv(name)
        _variables.pop(name, None)
    else:
        originals.os.putenv(name, value)
        _variables[name] = value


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


def replace_streams(stdin: io.TextIOBase, stdout: io.TextIOBase, stderr: io.TextIOBase) -> None:
    sys.stdin, sys.stdout, sys.stderr = stdin, stdout, stderr


def status_for(error: BaseException | None) -> int:
    """The one that Python ends with for this uncaught exception."""
    status = error.code if isinstance(error, SystemExit) else error
    return status if isinstance(status, int) else int(status is not None)


def restart_warning_filters() -> None:
    """Leave those that a new interpreter with the same options has."""
    warnings.resetwarnings()
    for kind in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
        warnings.simplefilter("ignore", kind)
    warnings.filterwarnings("default", category=DeprecationWarning, module=r"__main__\Z")
    warnings._processoptions(sys.warnoptions)  # type: ignore[attr-defined]
