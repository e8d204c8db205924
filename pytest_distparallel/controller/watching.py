"""The pytest process's side of the watcher, which is started once it may be needed."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from pytest_distparallel.comms.trace_files import TraceFolder
from pytest_distparallel.compat.originals import os
from pytest_distparallel.launch.processes import python_command
from pytest_distparallel.options import Options
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.messages import Goodbye, Ready
from pytest_distparallel.protocol.watching import Report, Settle, Settled, Stuck, Terms
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.watch import watcher

_SERVICE = "pytest_distparallel.watch.service"
_LOST = "the process that watches other launchers has died, so this test's processes went unchecked"


class Watch:
    def __init__(
        self,
        options: Options,
        narrator: Narrator,
        uncaptured: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._options, self._narrator, self._uncaptured = options, narrator, uncaptured
        self.listener = watcher.listen()
        self.address: str = self.listener.getsockname()
        self._channel: Channel | None = None
        self._terms, self._pid = Terms(), os.getpid()
        self._is_stuck = self._is_ready = False
        # While this process is at work for ranks, which an exception would leave in disorder.
        self.is_shielded = False
        # Whether a process has asked for it, and whether that process must wait.
        self.is_wanted = self._is_deferred = False

    def start(self) -> None:
        """As nobody's child, like the host. Of an xdist worker's streams only stderr is shown."""
        self.is_wanted = True
        if self._channel or self._is_deferred:
            return
        ours, theirs = socket.socketpair()
        descriptors = self.listener.fileno(), theirs.fileno()
        arguments = *descriptors, self._pid, asdict(self._narrator)
        with theirs, self._uncaptured():
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *python_command(_SERVICE, sys.path, *arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                check=True,
            )
        self._channel = Channel(ours)
        self._channel.send(self._terms)

    def defer(self, is_deferred: bool) -> None:
        """While ranks may be in a later test than that of the terms."""
        self._is_deferred = is_deferred
        if self.is_wanted:
            self.start()

    def begin(
        self,
        name: str,
        checks: str,
        allow: Sequence[str],
        deadline: float | None,
        is_on_ranks: bool,
    ) -> None:
        options, owner = self._options, None if is_on_ranks else os.getpid()
        trace = TraceFolder(Path(options.trace)).stem_for(name) if options.trace else None
        self._terms = Terms(
            name, checks, allow, options.idle_threads, options.stall, deadline, trace, owner
        )
        if self._channel:
            self._channel.send(self._terms)

    def is_stuck(self) -> bool:
        """Whether the test should be ended, as its processes have been."""
        if self._channel and not self._is_stuck:
            try:
                news = self._channel.read(block=False)
            except EOFError:
                news = [Ready()]  # `settle` tells of it.
            self._is_stuck = Stuck() in news
            self._is_ready |= Ready() in news
        return self._is_stuck

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        before, self.is_shielded = self.is_shielded, True
        try:
            yield
        finally:
            self.is_shielded = before

    def settle(self, has_failed: bool, is_last: bool = False) -> Settled:
        self.is_stuck()
        # A watcher that is still starting has heard nobody, and need not be waited for.
        if self._channel is None or not self._is_ready:
            return Settled()
        self._is_stuck = False
        self._channel.send(Settle(has_failed, is_last))
        try:
            with self.shielded():
                while not isinstance(answer := self._channel.receive(), Settled):
                    pass
        except EOFError:
            self._channel.close()
            self._channel = None
            self.start()
            return Settled([Report(_LOST, _LOST, fault="failed")])
        return answer

    def close(self) -> None:
        if self._channel:
            self._channel.send(Goodbye(0))
            with contextlib.suppress(EOFError), contextlib.closing(self._channel):
                while True:
                    self._channel.read()
        watcher.stop_listening(self.listener)
