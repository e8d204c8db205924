"""Private names and patches for torch.multiprocessing.spawn, and for multiprocessing beneath it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from multiprocessing import context, resource_tracker, spawn
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType
from typing import Any

import pytest

from pytest_distparallel.compat.interception import once_imported
from pytest_distparallel.compat.patches import Patch, Where

_SPAWN = Patch(
    Where.ADOPTION,
    "The code of `torch.multiprocessing.start_processes`; on a worker, multiprocessing's "
    "resource tracker",
    "To reach every reference to `spawn`, and to be the child that it would start",
)

MODULE = "torch.multiprocessing.spawn"


def _relay(*arguments: Any, _distparallel: Any, **keywords: Any) -> Any:
    __tracebackhide__ = True
    return _distparallel(*arguments, **keywords)


def _is_torchs(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__globals__.get("__name__") == MODULE


def divert_start_processes(config: pytest.Config, to: Callable[..., Any]) -> None:
    """Until the run ends, `start_processes(...)` calls `to(original, ...)`. So does `spawn`.

    The function keeps its identity and gets new code, which reaches every reference to it.
    """

    def divert(module: ModuleType) -> None:
        # Another plugin may have wrapped it.
        function = inspect.unwrap(module.start_processes, stop=_is_torchs)
        if not _is_torchs(function):
            return
        original = FunctionType(function.__code__, vars(module), None, function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        for name, value in (
            ("__code__", _relay.__code__),
            ("__kwdefaults__", {"_distparallel": functools.partial(to, original)}),
            ("__wrapped__", original),
        ):
            config.add_cleanup(_SPAWN.set(function, name, value))

    config.add_cleanup(once_imported(MODULE, divert))


class Unshareable(Exception):
    """Names something that only a child of the pytest process can be given."""


class _Starting:
    """What multiprocessing asks of the object that is starting a process."""

    def duplicate_for_child(self, descriptor: int) -> int:
        raise Unshareable("a queue, a pipe, a socket or shared memory")

    DupFd = int


def pickle_for_child(value: object, examine: Callable[[object], None]) -> bytes:
    """As multiprocessing does. `examine` sees each object that is not of a plain built-in type."""

    class Pickler(ForkingPickler):
        def reducer_override(self, obj: object) -> Any:
            examine(obj)
            return NotImplemented

    file = io.BytesIO()
    context.set_spawning_popen(_Starting())  # type: ignore[arg-type]
    try:
        Pickler(file).dump(value)
    finally:
        context.set_spawning_popen(None)
    return file.getvalue()


def preparation() -> dict[str, Any]:
    """What multiprocessing tells a new interpreter of this one."""
    data = spawn.get_preparation_data("")
    tracker = f"/proc/{os.getpid()}/fd/{resource_tracker.getfd()}"
    return data | {"authkey": bytes(data["authkey"]), "tracker": tracker}


def new_process(daemon: bool) -> Any:
    """It is never started here, but has the name and the parent that torch's would have."""
    process: Any = multiprocessing.get_context("spawn").Process(daemon=daemon)
    process._config["authkey"] = bytes(process.authkey)
    return process


def become_child(data: Mapping[str, Any]) -> None:
    """Take on the parent's `sys.argv`, `__main__`, start method, key and resource tracker."""
    # A tracker of the rank's own would remove the parent's shared memory as the rank ends.
    with contextlib.suppress(OSError):
        tracker: Any = resource_tracker._resource_tracker
        _SPAWN.set(tracker, "_fd", os.open(data["tracker"], os.O_WRONLY))
        _SPAWN.set(tracker, "_pid", None)
    spawn.prepare(data)


def run_as(process: Any, target: Callable[[], None]) -> int:
    """Be that process until `target` and its threads have ended. Returns the exit code."""
    stdin = sys.stdin
    _SPAWN.set(sys, "stdin", io.StringIO())

    def run() -> None:
        # multiprocessing has closed the stand-in. A debugger needs the rank's own.
        _SPAWN.set(sys, "stdin", stdin)
        target()

    process._target = run
    process.authkey = process.authkey
    never_ready, _ = os.pipe()
    code: int = process._bootstrap(parent_sentinel=never_ready)
    return code
