"""Shows that some code can do nothing of a kind, from all the objects that it could get at.

Code gets at its variables, at the attributes whose names it has, and at whatever the functions
among those get at. Code of Python's or torch's is not looked into, but is on a list or is not.

A heartbeat is ruled out so. Anything outside the list of harmless functions ends the search, and
the thread then counts as one that could act.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import gc
import inspect
import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from logging.handlers import QueueHandler
from types import (
    AsyncGeneratorType,
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from pytest_distparallel.compat import private_python
from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.protocol.stacks import TELLS_CALLS_APART, owner_of

_MOST_OBJECTS = 20_000
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_SUSPENDED = (GeneratorType, CoroutineType, AsyncGeneratorType)
_ROUTINES = (
    *(FunctionType, BuiltinFunctionType, MethodDescriptorType, ClassMethodDescriptorType),
    *(MethodWrapperType, WrapperDescriptorType),
)
# Python calls these for code that does not name them.
_IMPLICIT = ("__call__", "__enter__", "__exit__", "__iter__", "__next__", "__getitem__")
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "format", "int", "isinstance"),
    *("id", "len", "list", "max", "min", "print", "range", "repr", "round", "sorted", "str"),
    *("sum", "tuple", "zip"),
}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"}
_STORES |= {name.replace("STORE", "DELETE") for name in _STORES}
_PLACE_IN_A_GROUP = {"get_rank", "get_world_size", "rank", "size"}
_QUIET_MODULES = {
    *("time", "datetime", "math", "random", "itertools", "collections"),
    *("json", "pathlib", "posixpath", "genericpath", "io"),
}
_QUIET_FUNCTIONS = {
    *("threading.Event.wait", "threading.Event.is_set", "threading.current_thread"),
    *("threading.Event", "thread.allocate_lock", "thread.get_ident", "thread.lock"),
    *("posix.getpid", "posix.utime", "posix.stat", "posix.fsync", "posix.replace", "os.getenv"),
    *("builtins.open", "posix.getcwd"),
}
_QUIET_CLASSES = ("list.", "dict.", "set.", "tuple.", "str.", "lock.", "RLock.")


def can_signal(callback: Callable[..., object], is_private: Callable[[Any], bool]) -> bool:
    """Whether it could tell another thread that it has run, as arithmetic cannot.

    `is_private` says of a tensor whether other threads must leave it alone anyway.
    """

    def is_arithmetic(module: str, name: str) -> bool:
        is_torchs = f"{module}.".startswith("torch.") and "distributed" not in module
        return (is_torchs and "Future" not in name) or module == "math" or _is_pure(module, name)

    def is_inert(value: object) -> bool:
        if issubclass(type(value), torch.Tensor):
            return is_private(value)
        return not issubclass(type(value), list | set | dict | deque | bytearray)

    return not _Search(is_arithmetic, _STORES, is_inert).finds_nothing([callback])


def only_keeps_time(innermost: FrameType) -> bool:
    """Whether a thread can do no more than sleep, count, log and write files, until it ends."""

    def is_quiet(module: str, name: str) -> bool:
        if module == "logging":
            return all(map(_only_writes, _log_handlers()))
        if module == "os" and name.startswith(
            tuple(f"{kind.__name__}." for kind in type(os.environ).__mro__)
        ):
            return True
        if module.partition(".")[0] in _QUIET_MODULES or f"{module}.{name}" in _QUIET_FUNCTIONS:
            return True
        is_plain = module in ("builtins", "thread") and name.startswith(_QUIET_CLASSES)
        return is_plain or _is_pure(module, name)

    search, values = _Search(is_quiet, ()), []
    frame: FrameType | None = innermost
    # What it is in the middle of, such as a wait, is something that its own code has named.
    while frame and not _is_open(frame.f_code):
        frame = frame.f_back
    if frame is None:
        return False
    while frame and _is_open(frame.f_code):
        values += [*frame.f_locals.values(), *search.read(frame.f_code, frame.f_globals)]
        frame = frame.f_back
    while frame and private_python.starts_a_thread(frame.f_code):
        frame = frame.f_back
    return frame is None and search.finds_nothing(values)


def _log_handlers() -> list[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return [handler for logger in loggers for handler in getattr(logger, "handlers", ())]


def _only_writes(handler: logging.Handler) -> bool:
    """A queue's handler wakes a thread, and the user's own may do anything."""
    code = getattr(type(handler).emit, "__code__", None)
    return not (code is None or _is_open(code) or isinstance(handler, QueueHandler))


def _is_pure(module: str, name: str) -> bool:
    if module.startswith("torch.") and name.rpartition(".")[2] in _PLACE_IN_A_GROUP:
        return True
    return module == "builtins" and (
        name in _PURE_BUILTINS or name.endswith(("Error", "Exception"))
    )


def _is_open(code: CodeType) -> bool:
    return owner_of(code.co_filename) in TELLS_CALLS_APART


class _Search:
    def __init__(
        self,
        is_harmless: Callable[[str, str], bool],
        banned: Iterable[str],
        is_inert: Callable[[object], bool] = lambda _: True,
    ) -> None:
        """They judge a function by its module and name, an instruction, and any other object."""
        self._is_inert = is_inert
        self._is_harmless, self._banned = is_harmless, {"IMPORT_NAME", *banned}
        self._attributes: set[str] = set(_IMPLICIT)
        self._has_found = False

    def finds_nothing(self, roots: list[object]) -> bool:
        known = None
        # A function that is found late may name an attribute of an object that was found early.
        while known != len(self._attributes) and not self._has_found:
            known, pending = len(self._attributes), list(roots)
            seen: dict[int, object] = {}
            while pending and not self._has_found:
                if id(value := pending.pop()) not in seen:
                    seen[id(value)] = value
                    pending += self._beyond(value)
                self._has_found |= len(seen) + len(pending) > _MOST_OBJECTS
        return not self._has_found

    def read(self, code: CodeType, module: dict[str, object]) -> Iterator[object]:
        """The globals that it uses. Of a module such as `os`, only the part that it names."""
        loaded: object = None
        for name, argument in _instructions(code):
            self._has_found |= name in self._banned
            is_attribute = name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
            if is_attribute and type(loaded) is ModuleType and argument in vars(loaded):
                loaded = vars(loaded)[argument]
                continue
            yield loaded
            is_global = name in ("LOAD_GLOBAL", "LOAD_NAME")
            loaded = module.get(argument, vars(builtins).get(argument)) if is_global else None
            if is_attribute:
                self._attributes.add(argument)

    def _beyond(self, value: Any) -> list[object]:
        """By the type alone: `isinstance` may run a proxy's code."""
        kind = type(value)
        if kind in _SCALARS:
            return []
        if kind in (MethodType, classmethod, staticmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if kind is functools.partial:
            return [value.func, value.args, *value.keywords.values()]
        if kind is property:
            return [value.fget, value.fset]
        if kind is FunctionType and _is_open(value.__code__):
            cells = [_content(cell) for cell in value.__closure__ or ()]
            used = self.read(value.__code__, value.__globals__)
            return [*used, *cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        if kind in _ROUTINES or (issubclass(kind, type) and not _is_open_class(value)):
            self._has_found |= not self._is_harmless(*_name_of(value))
            return []
        self._has_found |= kind in _SUSPENDED or not self._is_inert(value)
        names = set(self._attributes)
        if issubclass(kind, _CONTAINERS):
            names.difference_update(_IMPLICIT if kind in _CONTAINERS else ())
        elif _is_open_class(owner := value if issubclass(kind, type) else kind):
            ancestors = filter(_is_open_class, owner.__mro__)
            found = (item for each in ancestors for item in vars(each).items())
            names.update(n for n, v in found if n.startswith("__") and type(v) is FunctionType)
            names -= {"__init__"} if owner is kind else set()
        beyond = [_attribute(value, name) for name in names]
        if issubclass(kind, _CONTAINERS):
            beyond += [each for each in gc.get_referents(value) if each is not kind]
        return beyond


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    """With those of the functions that it defines."""
    own = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return own + [instruction for each in inner for instruction in _instructions(each)]


def _is_open_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(file, str) and file.endswith(".py") and owner_of(file) in TELLS_CALLS_APART


def _content(cell: Any) -> object:
    return next(iter(gc.get_referents(cell)), None)


def _attribute(value: object, name: str) -> object:
    found = inspect.getattr_static(value, name, None)
    if type(found) is MemberDescriptorType and not issubclass(type(value), type):
        with contextlib.suppress(AttributeError):
            return found.__get__(value)
    return found


def _name_of(value: Any) -> tuple[str, str]:
    """The module and the qualified name of a function, a method written in C, or a class."""
    owner = getattr(value, "__objclass__", None) or type(getattr(value, "__self__", None))
    module = getattr(value, "__module__", None) or owner.__module__
    # A module's parts in C go by its name.
    return module.removeprefix("_"), value.__qualname__
