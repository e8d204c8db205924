"""Spares the pytest process the last garbage collections, where nobody could tell.

Most of its exit goes on taking torch's modules apart, object by object. If none of its objects has
anything left to do, they are frozen instead. The rest is Python's own exit: it waits for threads,
runs exit handlers and native destructors, flushes C's files and keeps the status.
"""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import os
import socket
import sys
import weakref
from types import GeneratorType
from typing import Any

from pytest_distparallel.compat import private_python
from pytest_distparallel.launch import resources
from pytest_distparallel.protocol import proc
from pytest_distparallel.rank import user_code

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
# Their callbacks only keep tables of living objects.
_BOOKKEEPERS = ("weakref", "_weakrefset", "logging", "threading")


def arrange(held_before: set[resources.Holding]) -> None:
    """`held_before` is what the process had as pytest started."""

    def freeze_if_idle() -> None:
        # Without /proc nothing tells what it holds, and these options ask for ResourceWarning.
        if sys.platform != "linux" or sys.flags.dev_mode or sys.warnoptions:
            return
        with contextlib.suppress(Exception):
            if not _has_work_left(held_before):
                private_python.freeze_garbage()

    private_python.after_all_exit_handlers(freeze_if_idle)


def _has_work_left(held_before: set[resources.Holding]) -> bool:
    objects = gc.get_objects()
    kinds = _types_within(objects)
    # A FileStore removes its file.
    store = getattr(sys.modules.get("torch.distributed"), "Store", None)
    if store and any(issubclass(kind, store) for kind in kinds):
        return True
    # It lists every object that was not taken apart. triton is built with it.
    if any("nanobind" in type.__repr__(kind) for kind in kinds):
        return True
    kinds = {k for k in kinds if private_python.finalizer_of(k) or issubclass(k, weakref.ref)}
    suspects = [each for each in objects if type(each) in kinds]
    if not all(map(_is_idle, suspects)):
        return True
    # Native objects show no finalizer, so they are known by their library or by what they hold.
    if any(map(user_code.may_have_destructors, user_code.native_libraries())):
        return True
    sockets = {each.fileno() for each in suspects if type(each) is socket.socket} - {-1}
    if resources.snapshot() - held_before - set(map(resources.of_file, sockets)):
        return True
    # These only close, as they do when the process ends.
    harmless = {*sockets, private_python.resource_tracker()[1]}
    return any(_is_own_file(number) for number, _ in proc.open_files() if number not in harmless)


def _types_within(objects: list[Any]) -> set[type]:
    """Also of what they hold and the collector does not list, such as native objects."""
    kinds: set[type] = set()
    while objects:
        kinds.update(map(type, objects))
        objects = list(itertools.filterfalse(gc.is_tracked, gc.get_referents(*objects)))
    return kinds


def _is_idle(each: Any) -> bool:
    kind = type(each)
    if issubclass(kind, weakref.ref) and not private_python.finalizer_of(kind):
        callback = each.__callback__
        # One of no module is the interpreter's own.
        return each() is None or getattr(callback, "__module__", None) in (None, *_BOOKKEEPERS)
    if kind in (io.StringIO, io.BytesIO, socket.socket):
        return True
    if issubclass(kind, _FILES):
        is_plain = private_python.finalizer_of(kind) is private_python.finalizer_of(io.FileIO)
        return is_plain and (each.closed or _is_standard_stream(each))
    return kind is GeneratorType and each.gi_frame is None


def _is_standard_stream(file: object) -> bool:
    """Python flushes those by name."""
    streams: list[Any] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    layers = ((each, each.buffer, getattr(each.buffer, "raw", None)) for each in streams if each)
    return any(file is layer for each in layers for layer in each)


def _is_own_file(descriptor: int) -> bool:
    """Rather than inherited. A program may have opened it before it started pytest."""
    try:
        return not os.get_inheritable(descriptor)
    except OSError:
        return False
