"""Notes what importing the tests does that a fork would get wrong."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType
from typing import Any

_NAMES = frozenset(
    [
        "RANK",
        "LOCAL_RANK",
        "GROUP_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
    ]
)


class ImportWatch:
    """Forked ranks would all inherit one answer to a read of `RANK`, and would have no threads."""

    def __init__(self) -> None:
        self.first_read: tuple[str, str, int] | None = None
        self.other_names: set[str] = set()
        self._other_threads = set(threading.enumerate())
        self._imported_threads: set[threading.Thread] = set()
        self._original: Any = type(os.environ)
        original, note, other_names = self._original, self._note, self.other_names

        def read(environ: Any, name: str) -> Any:
            if name in _NAMES:
                note(name, sys._getframe(1))
            elif name != "PYTEST_CURRENT_TEST":
                other_names.add(name)
            return original.__getitem__(environ, name)

        self._watching: Any = type(original.__name__, (original,), {"__getitem__": read})
        if not isinstance(os.environ, dict):
            os.environ.__class__ = self._watching

    def threads_from_imports(self) -> set[threading.Thread]:
        return set(threading.enumerate()) - self._other_threads

    def conftests_loaded(self) -> None:
        self._imported_threads = self.threads_from_imports()

    def collection_begins(self) -> None:
        """Threads that plugins have started since, as servers for instance, are not the tests'."""
        self._other_threads = set(threading.enumerate()) - self._imported_threads

    def stop(self) -> None:
        if type(os.environ) is self._watching:
            os.environ.__class__ = self._original

    def _note(self, name: str, frame: FrameType | None) -> None:
        while frame is not None and _package_of(frame) in ("os", "collections", "_collections_abc"):
            if frame.f_code.co_name in ("copy", "__iter__"):
                return
            frame = frame.f_back
        if frame is None or self.first_read is not None:
            return
        if _package_of(frame) not in ("torch", "pytest_distparallel"):
            self.first_read = name, frame.f_code.co_filename, frame.f_lineno


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
