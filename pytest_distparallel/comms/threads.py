"""Which of a rank's threads and children could still do something."""

from __future__ import annotations

import dis
import inspect
import queue
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from pytest_distparallel.compat.originals import functools, os, sys, threading, time
from pytest_distparallel.compat.private_python import innermost_frames, listed_threads
from pytest_distparallel.protocol import proc
from pytest_distparallel.protocol.stacks import Frame, stack_of

# How the names of the threads that run backward passes on accelerators begin.
AUTOGRAD_NAME = "pt_autograd"
TIMEOUT_PLUGIN = "pytest_timeout"
_MOMENT = 0.02


@dataclass(frozen=True)
class Place:
    """Where a thread was. Its frame would keep the locals of a function that has returned alive."""

    code: CodeType
    instruction: int
    parked: bool
    # Whether it is one of a library's helpers, with nothing to do.
    is_idle: bool
    # Whether it is in one of the standard library's waits, timed or not; and for a thread's end.
    is_waiting: bool
    is_joining: bool
    stack: Sequence[Frame]


def places(with_stacks: bool = False) -> dict[int, Place]:
    """Those of all threads but the caller, by ident."""
    frames = innermost_frames()
    del frames[threading.get_ident()]
    return {
        ident: Place(
            frame.f_code,
            frame.f_lasti,
            is_parked(frame),
            len(frames) > 1 and is_idle(frame),
            is_waiting(frame),
            is_joining(frame),
            stack_of(frame) if with_stacks else (),
        )
        for ident, frame in frames.items()
    }


def main_ident() -> int:
    return threading.main_thread().ident or threading.get_ident()


def active_threads() -> list[threading.Thread]:
    """Threads besides the caller and our own that could still act unprompted."""
    others = [thread for thread in listed_threads() if thread.ident != threading.get_ident()]
    found = places() if others else {}
    return [t for t in others if t.ident in found and not found[t.ident].parked]


def is_asleep(ident: int) -> bool:
    """False for a thread that is on a core or queued for one, as on a loaded machine."""
    tasks = {thread.ident: thread.native_id for thread in listed_threads()}
    # After a fork, the main thread's `native_id` can still be the parent's.
    tasks[threading.main_thread().ident] = os.getpid()
    return proc.thread_state(tasks.get(ident)) in ("S", None)


def are_others_asleep() -> bool:
    """All of the process's threads but the caller, native ones too. True outside Linux."""
    own = threading.get_native_id()
    return all(proc.thread_state(task) in ("S", None) for task in proc.threads() if task != own)


def cpu_time(thread: threading.Thread) -> float:
    """0 if it has ended, or cannot be told. To ask by its ident would then be undefined."""
    task = os.getpid() if thread is threading.main_thread() else thread.native_id
    try:
        return time.clock_gettime(~task << 3 | 6) if task and sys.platform == "linux" else 0
    except OSError:
        return 0


def is_resting(ident: int) -> bool:
    """Takes a moment, since a thread that waits for the caller to give up the GIL is asleep too."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return is_asleep(ident)
    clock = time.pthread_getcpuclockid(ident)
    used = time.clock_gettime(clock)
    time.sleep(_MOMENT)
    # On a loaded machine a busy thread can spend the whole moment queued for a core.
    is_queued = proc.thread_state(task_of(ident)) not in ("S", None)
    return not is_queued and time.clock_gettime(clock) - used < _MOMENT / 20


def task_of(ident: int) -> int:
    """Linux's id for a living thread, which is part of the id of its clock.

    `native_id` is missing for a thread that Python did not start, and can be stale after a fork.
    """
    return ~time.pthread_getcpuclockid(ident) >> 3


def has_children() -> bool:
    """Whether any thread has started a process that is still there. True if that cannot be told."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:
        return True  # macOS has it from Python 3.13.
    return True


_WAITING_MODULES = (
    "threading",
    "selectors",
    "multiprocessing.connection",
    "multiprocessing.queues",
)
# Their threads wake by the clock, but never communicate or release a rank that waits.
_HOUSEKEEPERS = (
    *("tqdm._monitor", "rich.live", "torch.utils.data._utils.pin_memory"),
    *("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer"),
)
_JOIN = getattr(threading.Thread.join, "__code__", None)
_TIMER = getattr(threading.Timer.run, "__code__", None)


def is_parked(frame: FrameType) -> bool:
    """Whether a thread with this innermost frame matters only if another thread wakes it."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if (module, function) in (("concurrent.futures.thread", "_worker"), ("threading", "_shutdown")):
        return True
    if module not in _WAITING_MODULES:
        return False
    caller: FrameType | None = frame
    while caller is not None and caller.f_globals.get("__name__") in _WAITING_MODULES:
        caller = caller.f_back
    if caller is not None and caller.f_globals.get("__name__") in _HOUSEKEEPERS:
        return True
    waits = ("wait", "join", "_wait_for_tstate_lock") if module == "threading" else ()
    return function in waits and frame.f_locals.get("timeout", 0) in (None, -1)


def is_waiting(frame: FrameType) -> bool:
    """The same, but the wait may have a timeout."""
    return frame.f_globals.get("__name__") in _WAITING_MODULES or is_parked(frame)


def is_joining(innermost: FrameType) -> bool:
    """Whether the thread waits for another to end."""
    return _JOIN in (innermost.f_code, innermost.f_back and innermost.f_back.f_code)


_SIMPLE_QUEUE = queue.SimpleQueue
_POOL_HANDLERS = ("_handle_workers", "_handle_tasks", "_handle_results")
# The threads that launchers, harnesses and progress bars keep. At most they end the process.
_SUPERVISORS = (
    ("lightning.fabric.strategies.launchers.subprocess_script", "run"),
    ("lightning_fabric.strategies.launchers.subprocess_script", "run"),
    ("lightning.pytorch.callbacks.progress.rich_progress", "run"),
    ("pytorch_lightning.callbacks.progress.rich_progress", "run"),
    ("torch.testing._internal.common_distributed", "_event_listener"),
    ("execnet.gateway_base", "_thread_receiver"),
)


def is_idle(innermost: FrameType) -> bool:
    """Whether a thread that sleeps here waits for work which only another thread can give it."""
    for frame in _outwards(innermost):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "_pydevd_bundle.pydevd_daemon_thread":
            # An IDE's helpers run a test's code only while that is paused.
            return True
        if (module, function) in _SUPERVISORS or _is_timeout_plugins_timer(frame):
            return True
        if (module, function) == ("logging.handlers", "dequeue"):
            # Another process may send it a record, but that is only logged.
            return True
        if module == "concurrent.futures.process" and function == "wait_result_broken_or_wakeup":
            return not frame.f_locals["self"].pending_work_items
        if module == "multiprocessing.pool" and function in _POOL_HANDLERS:
            return not frame.f_locals["cache"]
    return _waits_on_simple_queue(innermost)


def _is_timeout_plugins_timer(frame: FrameType) -> bool:
    if frame.f_code is not _TIMER:
        return False
    return getattr(frame.f_locals["self"].function, "__module__", "") == TIMEOUT_PLUGIN


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _waits_on_simple_queue(frame: FrameType) -> bool:
    """Its `get` is written in C, so the caller's instruction is all there is to see."""
    match _bare_calls(frame.f_code).get(frame.f_lasti):
        case [name, *attributes, "get"]:
            owner: Any = frame.f_locals.get(name, frame.f_globals.get(name))
            for attribute in attributes:
                owner = inspect.getattr_static(owner, attribute, None)
            return type(owner) is _SIMPLE_QUEUE
    return False


@functools.lru_cache(maxsize=256)
def _bare_calls(code: CodeType) -> dict[int, list[str]]:
    """For each instruction of a call such as `a.b.c()`, its names."""
    calls: dict[int, list[str]] = {}
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        kind, value = instruction.opname, instruction.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            names = names and [*names, value]
        elif kind in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME") or "LOAD_FAST" in kind:
            # Python 3.13 can do two steps in one instruction.
            names = [value[-1] if isinstance(value, tuple) else value]
        elif kind in ("PRECALL", "CALL", "CALL_METHOD") and not instruction.arg:
            calls[instruction.offset] = names
            names = names if kind == "PRECALL" else []
        elif kind != "EXTENDED_ARG":
            names = []
    return calls


# Seconds between readings. Each goes through all the machine's processes.
_LOAD_INTERVAL = 2.0


class LoadMeter:
    """How hard the rank's children and their children work, as a compiler does.

    Outside Linux a child counts only once it has ended.
    """

    def __init__(self) -> None:
        self._read_at, self._used, self._load = time.monotonic(), cpu_seconds(), 0.0

    def load(self) -> float:
        """How many cores the descendants kept busy between the last two readings."""
        now = time.monotonic()
        if now - self._read_at >= _LOAD_INTERVAL:
            used = cpu_seconds()
            # The sum falls when an orphan takes its time away with it.
            self._load = max(used - self._used, 0) / (now - self._read_at)
            self._read_at, self._used = now, used
        return self._load


def cpu_seconds() -> float:
    """Used by all descendants so far. The time of one that has been reaped goes to its parent."""
    times = os.times()
    reaped = times.children_user + times.children_system
    if sys.platform != "linux" or not has_children():
        return reaped
    total = sum(stat.ticks for stat in proc.descendants(os.getpid()).values())
    return reaped + total / os.sysconf("SC_CLK_TCK")
