"""The patches and private names that watching a collection needs. Every pytest run imports this."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import random
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any

import pytest

# The C library's functions that read a variable, and those that register an exit handler.
NATIVE_READS = ("getenv", "secure_getenv")
NATIVE_REGISTRATIONS = ("atexit", "on_exit", "__cxa_atexit")
# The options of pytest and pytest-reportlog that name a file which stays open.
_FILE_OPTIONS = ("debug", "log_file", "report_log")


@contextlib.contextmanager
def watching_variables(
    look: Callable[[str, FrameType], None], listing: Callable[[str, FrameType], str]
) -> Iterator[None]:
    """`listing` gets the first name whenever all are listed, and returns what to give for it."""
    environ: Any = type(os.environ)
    # `items()` and `dict()` look up the very names that were listed, which is no further look.
    listed: list[Any] = []

    class Watched(environ):
        def __getitem__(self, name: Any) -> Any:
            if isinstance(name, str | bytes):
                is_listed = hasattr(name, "listing") or any(name is each for each in listed)
                name = name[:]  # No longer of the class that `listing` gave it.
                if not is_listed:
                    look(os.fsdecode(name), sys._getframe(1))
            return environ.__getitem__(self, name)

        def __iter__(self) -> Iterator[Any]:
            names = list(environ.__iter__(self))
            listed[:] = names[1:]
            if names and isinstance(names[0], str):
                names[0] = listing(names[0], sys._getframe(1))
            else:
                look("*", sys._getframe(1))
            return iter(names)

    Watched.__name__ = environ.__name__
    watched = [each for each in (os.environ, os.environb) if type(each) is environ is not dict]
    for each in watched:
        each.__class__ = Watched
    try:
        yield
    finally:
        for each in watched:
            each.__class__ = environ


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


def watching_exit_handlers(
    registered: Callable[[FrameType, Any, tuple[Any, ...], dict[str, Any]], None],
    unregistered: Callable[[object], None],
    run_last: Callable[[], None],
) -> AbstractContextManager[None]:
    """`atexit` keeps no list that can be read. A `weakref.finalize` is its own function."""
    register, unregister = atexit.register, atexit.unregister
    finalize = weakref.finalize.__init__

    def watched_register(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        registered(sys._getframe(1), function, arguments, keywords)
        return register(function, *arguments, **keywords)

    def watched_unregister(function: Any, /) -> None:
        unregistered(function)
        unregister(function)

    def watched_finalize(finalizer: Any, /, *arguments: Any, **keywords: Any) -> None:
        finalize(finalizer, *arguments, **keywords)
        registered(sys._getframe(1), finalizer, (), {})

    register(run_last)
    return _patched(
        (atexit, "register", register, watched_register),
        (atexit, "unregister", unregister, watched_unregister),
        (weakref.finalize, "__init__", finalize, watched_finalize),
    )


def watching_chance(drawn: Callable[[FrameType], None]) -> AbstractContextManager[None]:
    """`uuid4`, `secrets` and new generators with no seed all end in one of these."""
    urandom, seed = os.urandom, random.Random.seed

    def watched_urandom(size: int, /) -> bytes:
        drawn(sys._getframe(1))
        return urandom(size)

    def watched_seed(generator: Any, a: Any = None, version: int = 2) -> None:
        if a is None:
            drawn(sys._getframe(1))
        seed(generator, a, version)

    return _patched(
        (os, "urandom", urandom, watched_urandom),
        (random, "_urandom", urandom, watched_urandom),
        (random.Random, "seed", seed, watched_seed),
    )


@contextlib.contextmanager
def _patched(*patches: tuple[object, str, object, object]) -> Iterator[None]:
    for owner, name, _, patch in patches:
        setattr(owner, name, patch)
    try:
        yield
    finally:
        for owner, name, original, patch in patches:
            # Another library may have wrapped it since.
            if getattr(owner, name) is patch:
                setattr(owner, name, original)


def files_of_reporters(config: pytest.Config) -> Iterator[int | str]:
    """Those that pytest keeps open, and plugins that no rank runs. Descriptors or paths."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    capturing = capture and capture._global_capturing
    for stream in (capturing.out, capturing.err) if capturing else ():
        with contextlib.suppress(AttributeError, OSError, ValueError):
            yield stream.tmpfile.fileno()
    paths = [config.getoption(name, None) for name in _FILE_OPTIONS]
    if config.pluginmanager.has_plugin("logging"):
        paths.append(config.getini("log_file"))
    yield from (str(config.invocation_params.dir / path) for path in paths if path)
    # pytest-rerunfailures, where xdist is installed.
    if connection := getattr(getattr(config, "failures_db", None), "sock", None):
        yield connection.fileno()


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
