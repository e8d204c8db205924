"""The one parser of Linux's /proc. Elsewhere each answer is empty. Every pytest run imports this.

psutil would not do. Even the host is a fork of the process that imported the suite, which may have
mocked that module, and on a rank it would give up the GIL for each process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from pytest_distparallel.compat.originals import ctypes, os

# Where the name begins in Linux's `struct dirent`.
_NAME_OFFSET = 19
_STAT_BYTES = 1024

# Its calls keep the GIL. Those of `os` would each wait 5 ms to get it back from a busy test.
_libc = ctypes.PyDLL(None)
_libc.opendir.restype = _libc.readdir.restype = ctypes.c_void_p


class Stat(NamedTuple):
    state: str
    parent: int
    # Clock ticks, with those of the children that it has reaped.
    ticks: int


class MemoryMap(NamedTuple):
    addresses: range
    permissions: str
    file: str


def processes() -> Iterator[tuple[int, Stat]]:
    """All of the machine's, by their ids. Keeps the GIL."""
    buffer = ctypes.create_string_buffer(_STAT_BYTES)
    for pid in _pids():
        descriptor = _libc.open(b"/proc/%d/stat" % pid, os.O_RDONLY | os.O_CLOEXEC)
        if descriptor < 0:
            continue
        size = _libc.read(descriptor, buffer, ctypes.c_size_t(_STAT_BYTES))
        _libc.close(descriptor)
        if stat := _parse_stat(buffer.raw[: max(size, 0)]):
            yield pid, stat


def process_state(pid: int) -> str | None:
    """The kernel's letter for it."""
    stat = _parse_stat(_read("stat", pid) or b"")
    return stat.state if stat else None


def descendants(ancestor: int) -> dict[int, Stat]:
    """Parents come before their children."""
    by_parent: dict[int, dict[int, Stat]] = {}
    for pid, stat in processes():
        by_parent.setdefault(stat.parent, {})[pid] = stat
    found: dict[int, Stat] = {}
    pending = [ancestor]
    while pending:
        found |= (young := by_parent.pop(pending.pop(), {}))
        pending += young
    return found


def child_above(pid: int, ancestor: int) -> int | None:
    """The child of that ancestor from which this process descends, or which it is."""
    while stat := _parse_stat(_read("stat", pid) or b""):
        if stat.parent == ancestor:
            return pid
        pid = stat.parent
    return None


def variable_of(pid: int, name: str) -> str | None:
    """In the environment with which that process began its program."""
    entries = (
        entry.partition("=") for entry in os.fsdecode(_read("environ", pid) or b"").split("\0")
    )
    return next((value for key, _, value in entries if key == name), None)


def command_of(pid: int) -> str:
    return os.fsdecode(_read("cmdline", pid) or b"")


def children(pid: int = 0) -> list[int]:
    """Those of the main thread of a process, by default this one."""
    pid = pid or os.getpid()
    if (listed := _read(f"task/{pid}/children", pid)) is not None:
        return [int(word) for word in listed.split()]
    return [child for child, stat in processes() if stat.parent == pid]


def thread_state(task: int | None) -> str | None:
    """The kernel's letter for this process's thread with this id, if it has one.

    It gives up the GIL, since a thread that waits for that would seem asleep.
    """
    stat = _parse_stat(_read(f"task/{task}/stat") or b"")
    return stat.state if stat else None


def threads() -> list[int]:
    """The kernel's ids for this process's."""
    return _numbers_in("task")


def thread_names() -> dict[int, str]:
    """The kernel's name for each of this process's threads, by its id."""
    names = {task: _read(f"task/{task}/comm") for task in threads()}
    return {task: name.decode(errors="replace") for task, name in names.items() if name}


def memory_maps() -> Iterator[MemoryMap]:
    for line in os.fsdecode(_read("maps") or b"").splitlines():
        addresses, permissions, _, _, _, *file = line.split(maxsplit=5)
        start, _, end = addresses.partition("-")
        yield MemoryMap(range(int(start, 16), int(end, 16)), permissions, "".join(file))


def open_files() -> Iterator[tuple[int, str]]:
    """Each of this process's descriptors, with what it is open on."""
    for descriptor in _numbers_in("fd"):
        with contextlib.suppress(OSError):
            yield descriptor, os.readlink(f"/proc/self/fd/{descriptor}")


def _parse_stat(content: bytes) -> Stat | None:
    # The program's name comes before these, and may have any character in it.
    fields = content.rpartition(b")")[2].split()
    return (
        Stat(fields[0].decode(), int(fields[1]), sum(map(int, fields[11:15]))) if fields else None
    )


def _pids() -> list[int]:
    folder, names = ctypes.c_void_p(_libc.opendir(b"/proc")), []
    if folder:
        while entry := _libc.readdir(folder):
            names.append(ctypes.string_at(entry + _NAME_OFFSET))
        _libc.closedir(folder)
    return [int(name) for name in names if name.isdigit()]


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/self/{folder}")]
    except OSError:
        return []


def _read(name: str, process: int | str = "self") -> bytes | None:
    content = b""
    try:
        descriptor = os.open(f"/proc/{process}/{name}", os.O_RDONLY)
        try:
            while part := os.read(descriptor, 1 << 16):
                content += part
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return content
