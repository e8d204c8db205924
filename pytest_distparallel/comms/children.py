"""Measures how hard a rank's children and their children work, as a compiler does."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_distparallel.comms import threads
from pytest_distparallel.compat.originals import ctypes, os, sys, time

# Seconds between readings. Each goes through all the machine's processes.
_INTERVAL = 2.0
# Where the name begins in Linux's `struct dirent`.
_NAME_OFFSET = 19
_STAT_BYTES = 1024

# Its calls keep the GIL. Those of `os` would each wait 5 ms to get it back from a busy test.
_libc = ctypes.PyDLL(None)
_libc.opendir.restype = _libc.readdir.restype = ctypes.c_void_p


class LoadMeter:
    def __init__(self) -> None:
        self._read_at, self._used, self._load = time.monotonic(), cpu_seconds(), 0.0

    def load(self) -> float:
        """How many cores the descendants kept busy between the last two readings."""
        now = time.monotonic()
        if now - self._read_at >= _INTERVAL:
            used = cpu_seconds()
            # The sum falls when an orphan takes its time away with it.
            self._load = max(used - self._used, 0) / (now - self._read_at)
            self._read_at, self._used = now, used
        return self._load


def cpu_seconds() -> float:
    """Used by all descendants so far. The time of one that has been reaped goes to its parent."""
    times = os.times()
    reaped = times.children_user + times.children_system
    if sys.platform != "linux" or not threads.has_children():
        return reaped
    children: dict[int, list[tuple[int, int]]] = {}
    for pid, parent, ticks in _processes():
        children.setdefault(parent, []).append((pid, ticks))
    total, pending = 0, children.pop(os.getpid(), [])
    while pending:
        pid, ticks = pending.pop()
        total += ticks
        pending += children.pop(pid, [])
    return reaped + total / os.sysconf("SC_CLK_TCK")


def _processes() -> Iterator[tuple[int, int, int]]:
    """Each one's id, its parent's, and the clock ticks that it and its reaped children used."""
    buffer = ctypes.create_string_buffer(_STAT_BYTES)
    for pid in _pids():
        descriptor = _libc.open(b"/proc/%d/stat" % pid, os.O_RDONLY | os.O_CLOEXEC)
        if descriptor < 0:
            continue
        size = _libc.read(descriptor, buffer, ctypes.c_size_t(_STAT_BYTES))
        _libc.close(descriptor)
        # The program's name comes before these, and may have any character in it.
        if fields := buffer.raw[: max(size, 0)].rpartition(b")")[2].split():
            yield pid, int(fields[1]), sum(map(int, fields[11:15]))


def _pids() -> list[int]:
    folder, names = ctypes.c_void_p(_libc.opendir(b"/proc")), []
    if folder:
        while entry := _libc.readdir(folder):
            names.append(ctypes.string_at(entry + _NAME_OFFSET))
        _libc.closedir(folder)
    return [int(name) for name in names if name.isdigit()]
