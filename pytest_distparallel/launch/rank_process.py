"""One rank process, as its host holds it."""

from __future__ import annotations

import codecs
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import Literal

from pytest_distparallel.comms.journal import read_journal, scratch_file
from pytest_distparallel.launch.starter import Starter
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.messages import OUTPUT_LIMIT, Exited, Stack
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.protocol.stacks import Frame, parse_dump, reaches_runner
from pytest_distparallel.rank.link import Descriptors

_DUMP_PATIENCE = 2.0


class RankProcess:
    def __init__(self, pool: int, rank: int, streaming: bool) -> None:
        self.pool, self.rank, self.streaming = pool, rank, streaming
        self.pid = self.run = 0
        self.stopped = False
        commands, far_commands = socket.socketpair()
        probes, far_probes = socket.socketpair()
        self.commands, self.probes = Channel(commands), Channel(probes)
        (stdout, far_stdout), (stderr, far_stderr) = os.pipe(), os.pipe()
        self.pipes: dict[Literal["stdout", "stderr"], OutputPipe] = {
            "stdout": OutputPipe(stdout),
            "stderr": OutputPipe(stderr),
        }
        self._dump, self._journal = scratch_file(), scratch_file()
        self._far_ends = (far_commands.detach(), far_probes.detach(), far_stdout, far_stderr)
        self._dump_request: tuple[float, int, bool] | None = None

    def start(
        self, starter: Starter, spec: RankSpec, store: int, disown: Callable[[], None]
    ) -> None:
        """`disown` closes the host's descriptors in a forked rank."""
        theirs = Descriptors(*self._far_ends, os.dup(self._dump), os.dup(self._journal), store)
        try:
            self.pid = starter.start(spec, theirs, disown)
        finally:
            for descriptor in (*self._far_ends, theirs.dump, theirs.journal):
                os.close(descriptor)

    def close(self) -> None:
        self.commands.close()
        self.probes.close()
        pipes = [pipe.descriptor for pipe in self.pipes.values()]
        for descriptor in (*pipes, self._dump, self._journal):
            os.close(descriptor)

    def kill(self) -> None:
        lifetime.send_signal(-self.pid)
        # A rank that has only just been forked has no group of its own yet.
        lifetime.send_signal(self.pid)

    def request_stack(self) -> None:
        os.ftruncate(self._dump, 0)
        self._dump_request = (time.monotonic() + _DUMP_PATIENCE, 0, self.stopped)
        # Once continued, the main thread would run on while another thread took the signal.
        send = lifetime.signal_main_thread if self.stopped else lifetime.send_signal
        send(self.pid, lifetime.DUMP_SIGNAL)
        lifetime.send_signal(self.pid, signal.SIGCONT)

    @property
    def owes_stack(self) -> bool:
        return self._dump_request is not None

    def requested_stack(self) -> Stack | None:
        """The answer to `request_stack`, once the dump has stopped growing."""
        if self._dump_request is None:
            return None
        deadline, seen, stopped = self._dump_request
        size = os.fstat(self._dump).st_size
        # The main thread comes last, and a rank on a busy machine can pause on its way there.
        if (
            size != seen or not reaches_runner(self._dumped_frames())
        ) and time.monotonic() < deadline:
            self._dump_request = (deadline, size, stopped)
            return None
        self._dump_request = None
        return Stack(self._dumped_frames(), stopped, read_journal(self._journal))

    def last_words(self, status: int) -> Exited:
        return Exited(status, self._dumped_frames(), read_journal(self._journal))

    def _dumped_frames(self) -> list[Frame]:
        return parse_dump(os.pread(self._dump, 1 << 20, 0).decode(errors="replace"))


_HALF = OUTPUT_LIMIT // 2
_READ_SIZE = 1 << 16


class OutputPipe:
    """Keeps the start and the end of what arrives between two calls of `take`."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._kept = bytearray()
        self._cut = 0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def read(self) -> bool:
        """Take in what the pipe holds. False once every writer has closed it."""
        # Bounded, so that an endless writer cannot keep the host from its other work.
        for _ in range(4):
            try:
                data = os.read(self.descriptor, _READ_SIZE)
            except BlockingIOError:
                break
            if not data:
                return False
            self._kept += data
            if (excess := len(self._kept) - OUTPUT_LIMIT) > 0:
                del self._kept[_HALF : _HALF + excess]
                self._cut += excess
            if len(data) < _READ_SIZE:
                break
        return True

    def take(self) -> str:
        if not self._kept:
            return ""
        if self._cut:
            self._kept[_HALF:_HALF] = f"\n... {self._cut:,} bytes of output cut ...\n".encode()
        text = self._decode(bytes(self._kept))
        self._kept.clear()
        self._cut = 0
        return text
