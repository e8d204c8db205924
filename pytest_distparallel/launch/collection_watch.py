"""Watches the suite load, for what leaves no trace afterwards. Every pytest run imports this.

No caller is trusted with the rank's variables. Importing torch does list the environment, since
tqdm searches it for `TQDM_`. So a library's listing counts as a look unless it was searched for
another prefix or handed to a program, and has left no copy behind.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import pytest

from pytest_distparallel.compat import private_python
from pytest_distparallel.compat.interception import NATIVE_REGISTRATIONS, watch_symbols
from pytest_distparallel.compat.patches import Patch, Undo, Where
from pytest_distparallel.launch import rank_variables, resources
from pytest_distparallel.protocol.stacks import Frame, is_runner, is_users
from pytest_distparallel.rank.user_code import is_librarys

_VARIABLES = Patch(
    Where.PYTEST,
    "The class of `os.environ`, during collection",
    "A look at `RANK` rules out a fork",
)
_HANDLERS = Patch(
    Where.PYTEST,
    "`atexit` and `weakref.finalize`, during collection",
    "To learn which exit handlers are the suite's",
)
_CHANCE = Patch(
    Where.PYTEST,
    "`os.urandom` and `random.Random.seed`, during collection",
    "Forks would share a value that was drawn by chance",
)
_COUNTING = Patch(
    Where.SIM,
    "The device's `device_count`, during collection",
    "A node has fewer devices than the pytest process",
)

RANK_VARIABLES = rank_variables.PLACE | {"MASTER_ADDR", "MASTER_PORT"}
# Stands for the name of a variable in a look at all of them.
EVERY_VARIABLE = "*"


@dataclass
class ExitHandler:
    """A call of `atexit.register`, or a `weakref.finalize`."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    # The suite's line that led to it. None if a library registered it for itself.
    site: Frame | None


@dataclass
class _Listing:
    """A library went through the environment, perhaps for its own prefix or to start a program."""

    site: Frame
    name: Callable[[], object] = lambda: None
    is_harmless: bool = False


class _TracedName(str):
    """The first name of a listing. What becomes of it becomes of them all."""

    listing: _Listing

    def startswith(self, prefix: str | tuple[str, ...], *span: object) -> bool:
        self.listing.is_harmless = not any(name.startswith(prefix) for name in RANK_VARIABLES)
        return super().startswith(prefix, *span)  # type: ignore[arg-type]

    def encode(self, encoding: str = "utf-8", errors: str = "strict") -> bytes:
        self.listing.is_harmless = True
        return super().encode(encoding, errors)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class CollectionWatch:
    def __init__(self) -> None:
        self.earlier_modules = frozenset(sys.modules)
        self.held_before = resources.snapshot()
        self.python_random_state = random.getstate()
        self.first_torch_seed: int | None = None
        # Each variable that was looked at, with the first place.
        self._looks: dict[str, Frame] = {}
        self._listings: list[_Listing] = []
        self._read_by_libraries: set[str] = set()
        # Whether the suite itself has asked the system for random bytes.
        self.has_taken_a_chance = False
        self.exit_handlers: list[ExitHandler] = []
        # It runs after all of the suite's exit handlers.
        self.after_exit_handlers = contextlib.ExitStack()
        self._patches = [
            *watching_variables(self._look, self._list),
            *watching_exit_handlers(
                self._register, self._unregister, self.after_exit_handlers.close
            ),
            *watching_chance(self._take_a_chance),
            watch_symbols(NATIVE_READS, lambda frame: self._look(EVERY_VARIABLE, frame)),
            watch_symbols(NATIVE_REGISTRATIONS, lambda frame: self._register(frame, int, (), {})),
        ]
        self._note_torch_seed()

    def stop(self) -> None:
        for undo in reversed(self._patches):
            undo()

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """For what every process does for itself, or no rank needs."""
        before = resources.snapshot()
        yield
        self.held_before |= resources.snapshot() - before

    def watch_counting(self, module: Any, variable: str) -> None:
        """To count a module's devices is to look at their variable, which native code hides."""
        device_count = module.device_count

        @functools.wraps(device_count)
        def watched() -> Any:
            if is_watching:
                self._look(variable, sys._getframe(1))
            return device_count()

        # Whoever imports the function by name keeps it.
        is_watching = [True]
        self._patches += [
            _COUNTING.set(module, "device_count", watched),
            _COUNTING.undone_by(is_watching.clear),
        ]

    def looks(self) -> dict[str, Frame]:
        copies = self._copies()
        return ({EVERY_VARIABLE: copies[0]} if copies else {}) | self._looks

    def read_by_libraries(self) -> set[str]:
        """The variables whose value a library may have kept."""
        return self._read_by_libraries.union(os.environ if self._copies() else ())

    def _copies(self) -> list[Frame]:
        """A harmless listing is none, unless it has left its names behind."""
        return [each.site for each in self._listings if not each.is_harmless or each.name()]

    def suite_exit_handler(self) -> Frame | None:
        """Where the suite has registered one that is still due."""
        due = (each for each in self.exit_handlers if getattr(each.function, "atexit", True))
        return next((each.site for each in due if each.site), None)

    def _look(self, name: str, frame: FrameType) -> None:
        self._note_torch_seed()
        cause = _cause_of(frame)
        if _package_of(cause) != "pytest_distparallel":
            self._looks.setdefault(name, _site(cause if _is_suites(cause) else _caller(frame)))
            if is_librarys(cause.f_code.co_filename):
                self._read_by_libraries.add(name)

    def _list(self, first_name: str, frame: FrameType) -> str:
        cause = _cause_of(frame)
        if _is_suites(cause) or _package_of(cause) == "pytest_distparallel":
            self._look(EVERY_VARIABLE, frame)
            return first_name
        traced = _TracedName(first_name)
        traced.listing = _Listing(_site(_caller(frame)), weakref.ref(traced))
        self._listings.append(traced.listing)
        return traced

    def _register(
        self,
        frame: FrameType,
        function: Callable[..., object],
        arguments: tuple[object, ...],
        keywords: dict[str, object],
    ) -> None:
        thread = getattr(function, "__self__", None)
        if isinstance(thread, threading.Thread) and private_python.is_needless_on_ranks(thread):
            return
        cause = _cause_of(frame)
        # torch's only take back the operators that a module has defined.
        is_own = _is_suites(cause) and _package_of(_caller(frame)) != "torch"
        site = _site(cause) if is_own else None
        self.exit_handlers.append(ExitHandler(function, arguments, keywords, site))

    def _take_a_chance(self, frame: FrameType) -> None:
        # Not as a standard module loads, such as multiprocessing with its key.
        self.has_taken_a_chance |= _is_suites(_caller(frame)) and _is_suites(_cause_of(frame))

    def _unregister(self, function: object) -> None:
        self.exit_handlers = [each for each in self.exit_handlers if each.function != function]

    def _note_torch_seed(self) -> None:
        # torch reads variables until its import ends, so this comes before anything can seed it.
        if self.first_torch_seed is None and "torch" in sys.modules:
            generator = private_python.namespace_of(sys.modules["torch"]).get("default_generator")
            self.first_torch_seed = generator and generator.initial_seed()


COLLECTION_WATCH: pytest.StashKey[CollectionWatch] = pytest.StashKey()


def _cause_of(frame: FrameType) -> FrameType:
    """On whose behalf this runs: the suite's, ours, a module's that is loading, or a hook's."""
    while frame.f_back and not is_runner(frame.f_back.f_code.co_filename):
        is_ours = _package_of(frame) == "pytest_distparallel"
        if is_ours or _is_suites(frame) or frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return frame


def _caller(frame: FrameType) -> FrameType:
    """The innermost frame outside the standard library."""
    while frame.f_back and _package_of(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return frame


def _is_suites(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename)


def _package_of(frame: FrameType) -> str:
    name = str(frame.f_globals.get("__name__", ""))
    return "" if name.startswith("pytest_distparallel.suites") else name.partition(".")[0]


def _site(frame: FrameType) -> Frame:
    return Frame(os.path.abspath(frame.f_code.co_filename), frame.f_lineno, frame.f_code.co_name)


# The C library's functions that read a variable, and those that register an exit handler.
NATIVE_READS = ("getenv", "secure_getenv")


def watching_variables(
    look: Callable[[str, FrameType], None], listing: Callable[[str, FrameType], str]
) -> list[Undo]:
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
    return [_VARIABLES.set(each, "__class__", Watched) for each in watched]


def watching_exit_handlers(
    registered: Callable[[FrameType, Any, tuple[Any, ...], dict[str, Any]], None],
    unregistered: Callable[[object], None],
    run_last: Callable[[], None],
) -> list[Undo]:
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
    return [
        _HANDLERS.set(atexit, "register", watched_register),
        _HANDLERS.set(atexit, "unregister", watched_unregister),
        _HANDLERS.set(weakref.finalize, "__init__", watched_finalize),
    ]


def watching_chance(drawn: Callable[[FrameType], None]) -> list[Undo]:
    """`uuid4`, `secrets` and new generators with no seed all end in one of these."""
    urandom, seed = os.urandom, random.Random.seed

    def watched_urandom(size: int, /) -> bytes:
        drawn(sys._getframe(1))
        return urandom(size)

    def watched_seed(generator: Any, a: Any = None, version: int = 2) -> None:
        if a is None:
            drawn(sys._getframe(1))
        seed(generator, a, version)

    return [
        _CHANCE.set(os, "urandom", watched_urandom),
        _CHANCE.set(random, "_urandom", watched_urandom),
        _CHANCE.set(random.Random, "seed", watched_seed),
    ]
