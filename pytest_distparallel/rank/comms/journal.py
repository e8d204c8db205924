"""A rank's last few operations, kept in a file so that they outlive a crash."""

from __future__ import annotations

import contextlib
import fcntl

from pytest_distparallel.internals.originals import os
from pytest_distparallel.wire.calls import Operation
from pytest_distparallel.wire.codec import decode, encode

_SLOTS = 16
_SLOT_SIZE = 16384


class Journal:
    """The file is not mapped: on a full disk, a write to a mapped page ends the process."""

    def __init__(self, descriptor: int) -> None:
        # On Linux, a file that is open for appending takes no notice of a write's offset.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        self._descriptor = descriptor
        self._written = 0

    def write(self, operation: Operation) -> None:
        self._fill(self._written % _SLOTS, encode(operation)[:_SLOT_SIZE])
        self._written += 1

    def clear(self) -> None:
        for slot in range(min(self._written, _SLOTS)):
            self._fill(slot, b"\n")
        self._written = 0

    def _fill(self, slot: int, line: bytes) -> None:
        try:
            os.pwrite(self._descriptor, line, slot * _SLOT_SIZE)
        except OSError:
            # It only helps to explain a crash, which is no reason to fail a test.
            return


def read_journal(descriptor: int) -> list[Operation]:
    content = os.pread(descriptor, _SLOTS * _SLOT_SIZE, 0)
    operations = []
    for start in range(0, len(content), _SLOT_SIZE):
        # A slot may be empty, or torn by the crash.
        with contextlib.suppress(ValueError):
            operation = decode(content[start : start + _SLOT_SIZE].partition(b"\n")[0])
            if isinstance(operation, Operation):
                operations.append(operation)
    return sorted(operations, key=lambda operation: operation.issued)
