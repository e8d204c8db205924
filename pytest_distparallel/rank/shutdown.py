"""Ends a rank as Python ends a process, but for what it shares with its template.

Finalising torch itself would take half a second of each rank's time, and save nothing.

Python's own exit would also remove temporary folders that other ranks share. So a rank runs its own
and its libraries' exit handlers, finalises the objects made since the fork, empties the suite's
modules and flushes C's files. If a native library beyond torch's could have destructors, it closes
its groups and takes Python's way after all, since C's `exit` alone would run some of torch's while
Python is alive, which aborts. Rank 0 goes last, as it serves the store.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import itertools
import multiprocessing
import shutil
import sys as real_sys
import tempfile
import threading as real_threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, NoReturn

from pytest_distparallel.compat import interception, private_python
from pytest_distparallel.compat.originals import gc, os, sys, threading
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_python import freeze_garbage
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.stacks import is_users
from pytest_distparallel.rank import user_code
from pytest_distparallel.rank.link import Link
from pytest_distparallel.rank.user_code import SuiteModules

_ENDING = Patch(
    Where.RANK,
    "As it exits: `sys.unraisablehook`, `threading.excepthook` and an audit hook",
    "To report late errors, and to learn which files a later process may write over",
)

Handler = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]

_REMOVERS = (shutil.rmtree, os.remove, os.unlink, os.rmdir)
_BUFFERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Inheritance:
    """What a template has that could act as a process ends. Its ranks must not clear it away."""

    def __init__(self, handlers: Sequence[Handler]) -> None:
        """`handlers` are those that libraries have registered for themselves."""
        handlers = [each for each in handlers if not is_standard_handler(each[0])]
        self._removers = [each for each in handlers if _removes_files(each[0])]
        self._shared = [each for each in handlers if not _removes_files(each[0])]
        # Held, so that no rank drops the last reference to one.
        self._objects = _with_finalizers(gc.get_objects())
        self.modules = SuiteModules()
        self.flush()

    def flush(self) -> None:
        for file in (each for each in self._objects if type(each) in _BUFFERS):
            with contextlib.suppress(OSError, ValueError):
                file.flush()

    def hand_down(self) -> None:
        """Leave the exit handlers that each rank is to run, and sort what each would sort."""
        self.modules.catch_up()
        user_code.native_libraries()
        private_python.restart_exit_handlers()
        for function, arguments, keywords in self._shared:
            atexit.register(function, *arguments, **keywords)

    def clear_up(self) -> None:
        """As a fork server ends."""
        due: list[Handler] = [(each, (), {}) for each in private_python.finalizers() if each.atexit]
        for function, arguments, keywords in reversed([*self._removers, *due]):
            with contextlib.suppress(Exception):
                function(*arguments, **keywords)


class Shutdown:
    """Made when the libraries have loaded: what is older than this is not finalised."""

    def __init__(self, link: Link) -> None:
        self.link = link
        # For a rank that has configured pytest for itself.
        self.unconfigure: Callable[[], None] | None = None
        self._inheritance: Inheritance | None = None
        self._inherited_finalizers: list[weakref.finalize[Any, Any]] = []
        self._is_sudden = False
        self.files_from_import: Sequence[str] = ()
        self._has_native_handler = False
        interception.watch_symbols(interception.NATIVE_REGISTRATIONS, self._note_native_handler)
        freeze_garbage()

    def inherit(self, inheritance: Inheritance) -> None:
        self._inheritance, self._inherited_finalizers = inheritance, private_python.finalizers()
        self.unconfigure = None
        freeze_garbage()

    def make_sudden(self) -> None:
        """For a worker that has called `os._exit`, and has gone on only so as to report."""
        self._is_sudden = True

    def tell_of_overwrites(self) -> None:
        """From now on the rank runs what its successor and the pytest process will run too."""
        told: set[str] = set()
        # Python cannot remove an audit hook, so undoing this leaves it no event to act on.
        events = {"open", "os.rename"}
        _ENDING.undone_by(events.clear)

        def tell(file: Any) -> None:
            path = os.path.abspath(os.fsdecode(file))
            if path not in told and "__pycache__" not in path and not self.link.is_in_child:
                told.add(path)
                self.link.send(m.Overwrites(path))

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in events and (event != "open" or arguments[2] & os.O_TRUNC):
                with contextlib.suppress(Exception):
                    tell(arguments[event == "os.rename"])

        for file in self.files_from_import:
            tell(file)
        sys.addaudithook(audit)

    def join_threads(self) -> None:
        others = [t for t in private_python.listed_threads() if t.ident != threading.get_ident()]
        names = sorted(f'"{thread.name}"' for thread in others if not thread.daemon)
        if names and not self._is_sudden:
            self.link.send(m.Closing(f"the thread{'s' * (len(names) > 1)} {', '.join(names)}"))
            try:
                private_python.join_threads()
            except Exception:
                # Python prints it and goes on. Its process pools can raise here, as one closes.
                traceback.print_exc()

    def run_exit_handlers(self) -> None:
        if self._is_sudden:
            return
        self.join_threads()
        private_python.restart_warning_filters()
        report_late_errors_to(self._warn)
        for finalizer in self._inherited_finalizers:
            finalizer.detach()
        children = [f'"{c.name}"' for c in multiprocessing.active_children() if not c.daemon]
        what = f"the child process {', '.join(sorted(children))}" if children else "exit handlers"
        self.link.send(m.Closing(what))
        private_python.run_exit_handlers()

    def run(self, status: int = 0, let_go: Callable[[bool], bool] = lambda _: False) -> NoReturn:
        """`let_go` is told whether native destructors are due, and says whether they may run."""
        is_thorough = False
        try:
            if self.unconfigure:
                self.unconfigure()
                self.link.catch_crashes()
            self.run_exit_handlers()
            if not self._is_sudden:
                self.link.send(m.Closing("finalizers"))
                self._finalise()
            is_thorough = let_go(not self._is_sudden and self._has_native_destructors())
        except BaseException:
            traceback.print_exc()
            status = 1
        self.link.flush_output()
        if is_thorough:
            private_python.finalise_everything(status)
        private_python.flush_native_files()
        private_python.exit_at_once(status)

    def _note_native_handler(self, _caller: object) -> None:
        self._has_native_handler = True

    def _has_native_destructors(self) -> bool:
        """Besides torch's. They run together, and torch's crash while Python is alive."""
        libraries = user_code.native_libraries()
        return self._has_native_handler or any(map(user_code.may_have_destructors, libraries))

    def _finalise(self) -> None:
        """Globals are still there for the finalizers, as they are in Python's last collection."""
        streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
        for stream in streams:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        objects = gc.get_objects()
        due = _outermost_first(_with_finalizers(objects), objects)
        # Finalizers may still print.
        due.sort(key=_writes_to_a_standard_stream)
        del objects
        private_python.finalise(due)
        del due
        if self._inheritance:
            self._inheritance.flush()
        modules = self._inheritance.modules if self._inheritance else SuiteModules()
        for module in reversed(modules.find()):
            empty(module)
        gc.collect()

    def _warn(self, unraisable: Any) -> None:
        error = unraisable.exc_value
        text = "".join(traceback.format_exception(type(error), error, unraisable.exc_traceback))
        text = f"an exit handler or a finalizer raised:\n{text.rstrip()}"
        self.link.send(m.Warned("pytest", "PytestWarning", text, "distparallel", 0))


def _removes_files(function: object) -> bool:
    return function in _REMOVERS or removes_a_temporary_folder(function)


def _with_finalizers(objects: Sequence[Any]) -> list[Any]:
    # By id, since a metaclass may define equality. There are so many that no loop is Python's.
    types = list(map(type, objects))
    kinds = dict(zip(map(id, types), types, strict=True))
    wanted = {key for key, kind in kinds.items() if private_python.finalizer_of(kind)}
    found = itertools.compress(objects, map(wanted.__contains__, map(id, types)))
    return [each for each in found if not _is_pytests(each)]


def _is_pytests(value: object) -> bool:
    """The generators of hooks that are under way would unwind into a session that is not ours."""
    if type(value) is not GeneratorType:
        return False
    code = value.gi_code
    return code.co_name.startswith("pytest_") or not is_users(code.co_filename)


def _writes_to_a_standard_stream(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return type(value) in (*_BUFFERS, io.FileIO) and value.fileno() <= 2
    return False


def _outermost_first(due: Sequence[object], among: Sequence[object]) -> list[object]:
    """Each before those that it refers to, so that a gzip stream ends before its file is closed."""
    shared = (type, ModuleType, FunctionType)
    unseen = (
        {id(each) for each in among if not issubclass(type(each), shared)} if due[1:] else set()
    )
    wanted, finished = set(map(id, due)), []
    unseen |= wanted
    stack: list[tuple[object, Iterator[object]]] = [(None, iter(due))]
    while stack:
        if (inner := next((x for x in stack[-1][1] if id(x) in unseen), None)) is not None:
            unseen.remove(id(inner))
            stack.append((inner, iter(gc.get_referents(inner))))
        elif id(done := stack.pop()[0]) in wanted:
            finished.append(done)
    return finished[::-1]


def is_standard_handler(function: object) -> bool:
    modules = ("logging", "multiprocessing.util", "weakref")
    return isinstance(function, weakref.finalize) or getattr(function, "__module__", "") in modules


def removes_a_temporary_folder(function: object) -> bool:
    return isinstance(getattr(function, "__self__", None), tempfile.TemporaryDirectory)


def empty(module: ModuleType) -> None:
    """As Python does last of all, so that native objects among its globals are destroyed."""
    names: Any = private_python.namespace_of(module)
    for name in reversed([name for name in names if name != "__builtins__"]):
        names[name] = None


def report_late_errors_to(hook: Callable[[Any], None]) -> None:
    """Those of exit handlers and finalizers. Python would have stopped the daemon threads."""
    _ENDING.set(real_sys, "unraisablehook", hook)
    _ENDING.set(real_threading, "excepthook", lambda _: None)
