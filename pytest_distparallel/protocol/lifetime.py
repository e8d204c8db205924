"""Tying the lives of processes together, so that none outlives pytest."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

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


def is_running(pid: int) -> bool:
    """False also for a process that has ended and that nothing has reaped, where /proc tells."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return exists(pid)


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


def _read_for_each_process(name: str) -> Iterator[tuple[int, bytes]]:
    for path in Path("/proc").glob(f"[0-9]*/{name}"):
        with contextlib.suppress(OSError):
            yield int(path.parent.name), path.read_bytes()


def children() -> list[int]:
    pid = os.getpid()
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_bytes().split()]
    except OSError:
        return [
            child
            for child, stat in _read_for_each_process("stat")
            if stat.rpartition(b")")[2].split()[1:2] == [b"%d" % pid]
        ]


def memory_maps() -> Iterator[tuple[int, str, str]]:
    """The address, the permissions and the name of each of this process's. Only Linux tells."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            addresses, permissions, _, _, _, *name = line.split(maxsplit=5)
            yield int(addresses.partition("-")[0], 16), permissions, "".join(name)


def world_of(pid: int) -> int | None:
    """The pool whose rank started a program, if its environment still says so."""
    with contextlib.suppress(OSError, ValueError):
        environment = Path(f"/proc/{pid}/environ").read_bytes()
        return int(environment.partition(f"{WORLD_VARIABLE}=".encode())[2].partition(b"\0")[0])
    return None


def kill_descendants_of(owner: str) -> None:
    """End what the ranks of a dead host left behind."""
    mark = f"{OWNER_VARIABLE}={owner}".encode()
    for pid, environment in _read_for_each_process("environ"):
        if mark in environment.split(b"\0"):
            send_signal(pid)
