"""Private names of Python, of its standard library and of the C library."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import functools
import gc as real_gc
import logging
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

from pytest_distparallel.compat import originals
from pytest_distparallel.compat.originals import gc, operator
from pytest_distparallel.compat.patches import Patch, Undo, Where

_FREEZE = Patch(
    Where.PYTEST,
    "`gc.freeze()`: before a fork, on ranks, and at exit if no object has anything left to do",
    "Collecting garbage would copy the memory that forks share, and takes most of an exit",
)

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


def starts_a_thread(code: CodeType) -> bool:
    """Whether it is of the frames around a thread's own function, after which it only ends."""
    return code in _AROUND_A_THREAD


def count_threads() -> int:
    return len(_listed)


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


def feeds_a_queue() -> bool:
    """Whether this thread pickles for a `multiprocessing.Queue` that only prints its errors."""
    from multiprocessing.queues import Queue

    handler = Queue._on_queue_feeder_error  # type: ignore[attr-defined]
    thread: Any = listed_thread(originals.threading.get_ident())
    return thread is not None and any(argument is handler for argument in thread._args)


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


def interpreter_flags() -> list[str]:
    """The options that start an interpreter like this one."""
    from subprocess import _args_from_interpreter_flags  # type: ignore[attr-defined]

    # That function leaves out -u, and most of -X.
    flags: list[str] = _args_from_interpreter_flags()
    flags += ["-u"] * getattr(sys.__stdout__, "write_through", False)
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    return flags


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


def finalizers() -> list[Any]:
    """Every `weakref.finalize` that has yet to be called."""
    return list(_finalize._registry)


def join_threads() -> None:
    """Executors stop their idle workers here."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def after_all_exit_handlers(last: Callable[[], None]) -> None:
    """Even those that are older than this call: `atexit` lets go of none until all have run."""

    class Handler:
        has_run = False

        def __call__(self) -> None:
            self.has_run = True

        def __del__(self) -> None:
            if self.has_run:
                # Or `last` would find an object that has yet to be finalised.
                del Handler.__del__
                last()

    atexit.register(Handler())


def finalise(objects: Iterable[object]) -> None:
    """Call each one's `__del__`, which is then never called again."""
    for each in objects:
        _call_finalizer(ctypes.py_object(each))


def finalise_everything(status: int) -> NoReturn:
    """Python's own way out, from wherever the stack is."""
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError("Py_Exit has returned")


def flush_native_files() -> None:
    _libc.fflush(None)


def namespace_of(module: object) -> Mapping[str, Any]:
    """Not by getattr or isinstance, which would load a lazy module."""
    is_module = issubclass(type(module), ModuleType)
    return vars(ModuleType)["__dict__"].__get__(module) if is_module else {}


def finalizer_of(kind: type) -> object:
    """A class's `__del__`, or None. Its metaclass is not asked."""
    namespaces = map(vars(type)["__dict__"].__get__, vars(type)["__mro__"].__get__(kind))
    return next((each["__del__"] for each in namespaces if "__del__" in each), None)


def is_needless_on_ranks(thread: threading.Thread) -> bool:
    """Progress bars work without their monitor, and no rank runs pytest-rerunfailures."""
    target = vars(thread).get("_target")
    modules = type(thread).__module__, getattr(target, "__module__", None)
    return "tqdm._monitor" in modules or "pytest_rerunfailures" in modules


def progress_lock_address() -> int | None:
    """Where the semaphore is mapped with which tqdm keeps the bars of several processes apart."""
    try:
        return int(sys.modules["tqdm.std"].TqdmDefaultWriteLock.mp_lock._semlock.handle)
    except (AttributeError, KeyError):
        return None


def resource_tracker() -> tuple[int | None, int | None]:
    """The id of multiprocessing's tracker, and the pipe to it, which forks are meant to share.

    From Python 3.14 any lock of multiprocessing's starts it, such as a progress bar's.
    """
    module: Any = sys.modules.get("multiprocessing.resource_tracker")
    return (module._resource_tracker._pid, module._resource_tracker._fd) if module else (None, None)


def entropy_of(bit_generator: Any) -> Any:
    """numpy's `seed_seq`, which is public only from 1.25."""
    return getattr(bit_generator, "seed_seq", None) or getattr(bit_generator, "_seed_seq", None)


def freeze_garbage() -> Undo:
    """Keep all objects so far from the garbage collector."""
    real_gc.freeze()
    return _thaw()


@functools.cache
def _thaw() -> Undo:
    """One for all freezes, of which a template makes one for each rank."""

    def thaw() -> None:
        _thaw.cache_clear()
        real_gc.unfreeze()

    return _FREEZE.undone_by(thaw)
