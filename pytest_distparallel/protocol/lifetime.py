"""Tying the lives of processes together, so that none outlives pytest."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys

from pytest_distparallel.protocol import proc

# Every descendant of a rank inherits this variable, even one that starts its own session.
OWNER_VARIABLE = "PYTEST_DISTPARALLEL_HOST"
WORLD_VARIABLE = "PYTEST_DISTPARALLEL_WORLD"
# faulthandler answers this signal with a stack, whoever holds the GIL.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Linux's numbers for tgkill, which glibc has a function for only from 2.30.
_TGKILL_BY_MACHINE = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}
_SYS_TGKILL = _TGKILL_BY_MACHINE.get(os.uname().machine) if sys.platform == "linux" else None

_libc = ctypes.PyDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def send_signal(pid: int, number: int = signal.SIGKILL) -> None:
    """Signal a process, or with a negative id its group, if it is still there."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def signal_thread(pid: int, task: int, number: int) -> bool:
    """Whether the thread with this id in the kernel could be signalled. Keeps the GIL."""
    if hasattr(_libc, "tgkill"):
        return bool(_libc.tgkill(pid, task, int(number)) == 0)
    if _SYS_TGKILL is None:
        return False
    return bool(_libc.syscall(*map(ctypes.c_long, (_SYS_TGKILL, pid, task, number))) == 0)


def signal_main_thread(pid: int, number: int) -> None:
    """Where threads cannot be addressed, any of the process's may get the signal."""
    if not signal_thread(pid, pid, number):
        send_signal(pid, number)


def is_running(pid: int) -> bool:
    """False also for a process that has ended and that nothing has reaped, where /proc tells."""
    state = proc.process_state(pid)
    return exists(pid) if state is None else state != "Z"


def world_of(pid: int) -> int | None:
    """The pool whose rank started a program, if its environment still says so."""
    world = proc.variable_of(pid, WORLD_VARIABLE) or ""
    return int(world) if world.isdecimal() else None


def kill_descendants_of(owner: str) -> None:
    """End what the ranks of a dead host left behind."""
    for pid, _ in proc.processes():
        if proc.variable_of(pid, OWNER_VARIABLE) == owner:
            send_signal(pid)
