"""Keeps a pytest process that has run no test from writing over what its ranks have saved.

It has imported the suite too, so it has the same exit handlers and open files, but no results.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import stat
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.host import holdings
from pytest_distparallel.host.collection_watch import CollectionWatch

# File times come from a clock that lags by up to a tick.
_TICK = 0.02


class RanksFiles:
    """A pytest plugin."""

    def __init__(self, watch: CollectionWatch) -> None:
        self._watch, self._began = watch, time.time() - _TICK
        self._kept: dict[Path, bytes] | None = None
        sys.addaudithook(self._before_write)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self._ended = time.time()
        atexit.register(self._before_exit_handlers)
        # This hook may also report on the whole run, which no rank knows of.
        with self._keeping(only_longer=True):
            return (yield)

    def _before_exit_handlers(self) -> None:
        self._watch.after_exit_handlers.enter_context(self._keeping(only_longer=False))
        for descriptor in holdings.descriptors_since(self._watch.held_before):
            with contextlib.suppress(OSError):
                if _has_been_written_by_another(descriptor):
                    with open(os.devnull, "wb") as null:
                        os.dup2(null.fileno(), descriptor)

    @contextlib.contextmanager
    def _keeping(self, only_longer: bool) -> Iterator[None]:
        self._kept = kept = dict[Path, bytes]()
        try:
            yield
        finally:
            self._kept = None
            for path, content in kept.items():
                with contextlib.suppress(OSError):
                    if path.stat().st_size < len(content) or not only_longer:
                        path.write_bytes(content)

    def _before_write(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._kept is None:
            return
        if event == "os.rename" or (event == "open" and arguments[2] & os.O_TRUNC):
            with contextlib.suppress(OSError, TypeError, ValueError):
                path = Path(os.fsdecode(arguments[event == "os.rename"])).absolute()
                if path.is_file() and self._began <= path.stat().st_mtime <= self._ended:
                    self._kept.setdefault(path, path.read_bytes())


def _has_been_written_by_another(descriptor: int) -> bool:
    flags, status = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor)
    overwrites = flags & os.O_ACCMODE == os.O_WRONLY and not flags & os.O_APPEND
    is_file = stat.S_ISREG(status.st_mode)
    return overwrites and is_file and status.st_size != os.lseek(descriptor, 0, os.SEEK_CUR)
