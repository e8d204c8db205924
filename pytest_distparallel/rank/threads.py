"""Which of a rank's threads could still do something."""

from __future__ import annotations

import contextlib
import gc
import operator
import os
import sys
import threading
from pathlib import Path
from types import FrameType

PROBE_THREAD_NAME = "distparallel-probes"
# How the names of the threads that run backward passes on accelerators begin.
AUTOGRAD_NAME = "pt_autograd"
_WAITING_MODULES = (
    "threading",
    "selectors",
    "multiprocessing.connection",
    "multiprocessing.queues",
)
# Their threads wake by the clock, but never communicate or release a rank that waits.
_HOUSEKEEPERS = ("tqdm._monitor", "torch.utils.data._utils.pin_memory")


def innermost_frames() -> dict[int, FrameType]:
    """Each thread's, by its ident.

    A caller that stores the result must drop its own thread's entry. That cycle would keep the
    test's locals alive until a garbage collection.
    """
    if not (3, 11) <= sys.version_info < (3, 11, 12):
        return sys._current_frames()
    # There, a garbage collection that starts inside the call can deadlock (cpython#106883).
    # No bytecode runs between the steps, so no other thread sees the collector switched off.
    steps = gc.disable, sys._current_frames, gc.enable if gc.isenabled() else gc.disable
    return tuple(map(operator.methodcaller("__call__"), steps))[1]


def is_parked(frame: FrameType) -> bool:
    """Whether a thread with this innermost frame matters only if another thread wakes it."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if (module, function) == ("concurrent.futures.thread", "_worker"):
        return True
    if module not in _WAITING_MODULES:
        return False
    caller: FrameType | None = frame
    while caller is not None and caller.f_globals.get("__name__") in _WAITING_MODULES:
        caller = caller.f_back
    if caller is not None and caller.f_globals.get("__name__") in _HOUSEKEEPERS:
        return True
    untimed = module == "threading" and frame.f_locals.get("timeout", 0) in (None, -1)
    return untimed and function in ("wait", "join", "_wait_for_tstate_lock")


def active_threads() -> list[threading.Thread]:
    """Threads besides the caller and our own that could still act unprompted."""
    threads = [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and thread.name != PROBE_THREAD_NAME
    ]
    frames = innermost_frames() if threads else {}
    frames.pop(threading.get_ident(), None)
    return [t for t in threads if t.ident in frames and not is_parked(frames[t.ident])]


def is_asleep(ident: int) -> bool:
    """False for a thread that is on a core or queued for one, as on a loaded machine."""
    task = next((t.native_id for t in threading.enumerate() if t.ident == ident), None)
    return state_of(task) in ("S", None)


def state_of(task: int | None) -> str | None:
    """The kernel's letter for the thread with this id, if it has one."""
    try:
        stat = Path(f"/proc/self/task/{task}/stat").read_bytes()
    except OSError:
        return None
    return stat.rpartition(b")")[2].split()[0].decode()


def names() -> dict[int, str]:
    """The kernel's name for each of this process's threads, by its id."""
    found = {}
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            found[int(path.parent.name)] = os.fsdecode(path.read_bytes())
    return found
