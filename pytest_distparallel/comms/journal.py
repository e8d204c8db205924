"""Writes down every call of a rank, so that the rules see it however the rank ends.

Lines go to the controller in batches. Until then they are also in a file, which the rank's host
reads if the rank dies or does not answer.
"""

from __future__ import annotations

import contextlib
import fcntl
import os as real_os
import tempfile
from collections.abc import Callable, Hashable

from pytest_distparallel.compat.originals import os
from pytest_distparallel.protocol import history
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.codec import Message, encode
from pytest_distparallel.protocol.messages import Recorded

_BATCH = 1024


class Journal:
    """The file is not mapped: on a full disk, a write to a mapped page ends the process."""

    def __init__(self, descriptor: int, send: Callable[[Message], None]) -> None:
        self._descriptor, self._send = descriptor, send
        self._lines: list[bytes] = []
        self._kinds: dict[Hashable, int] = {}
        self._is_file_whole = True

    def begin(self) -> None:
        self._kinds.clear()
        self.forget()

    def write_call(self, call: Operation, kind: Hashable) -> None:
        """Calls of one kind differ only in their three numbers."""
        if first := self._kinds.get(kind):
            return self.write(history.REPEAT, first, call.issued, call.number, call.batch)
        if len(self._kinds) == history.MOST_KINDS:
            self._kinds.clear()
        self._add(encode(call))
        self._kinds[kind] = call.issued

    def write(self, *words: object) -> None:
        self._add(f"{' '.join(map(str, words))}\n".encode())

    def unsent(self) -> str:
        return b"".join(self._lines).decode()

    def forget(self) -> None:
        """The controller has the lines so far, or no longer needs them."""
        if self._lines:
            self._lines = []
            try:
                os.ftruncate(self._descriptor, 0)
                self._is_file_whole = True
            except OSError:
                self._is_file_whole = False

    def close(self) -> None:
        """Later lines go nowhere."""
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)

    def _add(self, line: bytes) -> None:
        self._lines.append(line)
        if len(self._lines) >= _BATCH:
            self._send(Recorded(self.unsent()))
            self.forget()
        elif self._is_file_whole:
            try:
                self._is_file_whole = os.write(self._descriptor, line) == len(line)
            except OSError:
                self._is_file_whole = False


def scratch_file() -> int:
    """It has no name, so nothing is left behind however the run ends."""
    if hasattr(real_os, "memfd_create"):
        # In memory, so that a crash can be explained on a full disk too.
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create("distparallel")
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
            return descriptor
    with tempfile.TemporaryFile("a+b") as file:
        return os.dup(file.fileno())


def read_journal(descriptor: int) -> str:
    """What a rank has yet to send."""
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
