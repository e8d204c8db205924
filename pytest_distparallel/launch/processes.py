"""Forks. A host is nobody's child, so tests which count, await or kill children never meet it."""

from __future__ import annotations

import contextlib
import os
import selectors
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from pytest_distparallel.protocol import lifetime

_KILL_PATIENCE = 10.0


class HostProcess:
    """A host, known by a pipe. It writes its id there, and at last its exit status.

    The pipe closes with the process, whether or not anything reaps it.
    """

    def __init__(self, owner: str, launch: Callable[[int], int]) -> None:
        """`launch` starts a child that calls `detach` with the descriptor, and returns its id."""
        # What marks the descendants of its ranks.
        self.owner = owner
        # None unless the host has cleared up after itself.
        self.status: int | None = None
        reading, writing = os.pipe()
        self._pipe = open(reading, "rb", buffering=0)  # noqa: SIM115
        try:
            go_between = launch(writing)
        finally:
            os.close(writing)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(go_between, 0)
        self._pid = int(self._pipe.readline() or 0)

    def wait(self, seconds: float | None) -> bool:
        """Whether the host has ended."""
        with selectors.PollSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            while selector.select(seconds):
                if not (line := self._pipe.readline()):
                    return True
                self.status = int(line)
        return False

    def end(self, patience: float) -> None:
        if not self.wait(patience):
            lifetime.send_signal(self._pid)
            self.wait(_KILL_PATIENCE)
        self._pipe.close()
        # Orphans fall to pytest itself where it is a container's first process.
        with contextlib.suppress(ChildProcessError):
            if self._pid:
                os.waitpid(self._pid, os.WNOHANG)


def fork(body: Callable[[], int]) -> int:
    """Run `body` in a child that leads a new session and never returns into pytest."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    with warnings.catch_warnings():
        # Python warns of any thread. Those that make a fork unsafe have been looked for.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        os.setsid()
        status = body()
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def detach(descriptor: int, serve: Callable[[], int]) -> NoReturn:
    """End this process, and run `serve` in an orphan that leads a new session."""

    def orphan() -> int:
        os.set_inheritable(descriptor, False)
        pipe = open(descriptor, "wb", buffering=0)  # noqa: SIM115
        os.register_at_fork(after_in_child=pipe.close)
        pipe.write(b"%d\n" % os.getpid())
        status = serve()
        with contextlib.suppress(BrokenPipeError):
            pipe.write(b"%d\n" % status)
        return status

    fork(orphan)
    os._exit(0)
