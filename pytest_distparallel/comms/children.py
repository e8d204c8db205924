"""Measures how hard a rank's children and their children work, as a compiler does.

Outside Linux a child counts only once it has ended.
"""

from __future__ import annotations

from pytest_distparallel.comms import threads
from pytest_distparallel.compat.originals import os, sys, time
from pytest_distparallel.protocol import proc

# Seconds between readings. Each goes through all the machine's processes.
_INTERVAL = 2.0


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
    for pid, stat in proc.processes():
        children.setdefault(stat.parent, []).append((pid, stat.ticks))
    total, pending = 0, children.pop(os.getpid(), [])
    while pending:
        pid, ticks = pending.pop()
        total += ticks
        pending += children.pop(pid, [])
    return reaped + total / os.sysconf("SC_CLK_TCK")
