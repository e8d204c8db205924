"""A rank's last few operations, kept in a file so that they outlive a crash."""

from __future__ import annotations

import contextlib
import mmap
import os

from pytest_distparallel.wire.calls import Operation
from pytest_distparallel.wire.codec import decode, encode

_SLOTS = 16
_SLOT_SIZE = 4096


class Journal:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _SLOTS * _SLOT_SIZE)
        self._memory = mmap.mmap(descriptor, _SLOTS * _SLOT_SIZE)
        self._written = 0

    def write(self, operation: Operation) -> None:
        line = encode(operation)[:_SLOT_SIZE]
        start = self._written % _SLOTS * _SLOT_SIZE
        self._memory[start : start + len(line)] = line
        self._written += 1

    def clear(self) -> None:
        for slot in range(min(self._written, _SLOTS)):
            self._memory[slot * _SLOT_SIZE] = 0
        self._written = 0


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
