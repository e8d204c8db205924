"""Under pytest-xdist: which worker may use which devices.

A lease is a lock on a file, so the kernel ends it when its worker dies.
"""

from __future__ import annotations

import fcntl
import time
from pathlib import Path
from typing import IO

_RETRY_INTERVAL = 0.05


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlock(file: IO[bytes]) -> None:
    # Closing would not do: a child that a test forked shares the lock.
    fcntl.flock(file, fcntl.LOCK_UN)


class Lease:
    def __init__(self, folder: Path, count: int) -> None:
        self._queue = (folder / "device-queue.lock").open("ab")
        self._files = [(folder / f"device-{index}.lock").open("ab") for index in range(count)]
        self.devices: list[int] = []

    def acquire(self, count: int) -> None:
        """Wait for this many devices, or all. One worker gathers at a time, so none deadlocks."""
        count = min(count, len(self._files))
        self.release()
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        try:
            while True:
                for index, file in enumerate(self._files):
                    if len(self.devices) < count and index not in self.devices and _try_lock(file):
                        self.devices.append(index)
                if len(self.devices) == count:
                    self.devices.sort()
                    return
                time.sleep(_RETRY_INTERVAL)
        finally:
            _unlock(self._queue)

    def is_wanted(self) -> bool:
        """Whether another worker is waiting for devices."""
        if not _try_lock(self._queue):
            return True
        _unlock(self._queue)
        return False

    def release(self) -> None:
        for index in self.devices:
            _unlock(self._files[index])
        self.devices = []

    def close(self) -> None:
        self.release()
        for file in (self._queue, *self._files):
            file.close()
