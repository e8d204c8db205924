"""What a process owns, and a fork would lose or share. Every pytest run imports this."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_distparallel.compat import private_python
from pytest_distparallel.protocol import proc

_KINDS = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a pipe"}


@dataclass(frozen=True)
class Holding:
    # A thread, a process's id, a file's device and inode, or an address.
    identity: object
    # What collection did to get it.
    deed: str = field(default="", compare=False)


def snapshot() -> set[Holding]:
    """Only Linux tells of more than threads."""
    return {*_threads(), *_children(), *dict(_open_files()).values(), *_shared_memory()}


def descriptors_since(before: set[Holding]) -> list[int]:
    return [descriptor for descriptor, holding in _open_files() if holding not in before]


def files_written_since(before: set[Holding]) -> list[str]:
    """The open ones that a process which opens them again writes over."""
    descriptors = filter(writes_in_place, descriptors_since(before))
    files = dict(proc.open_files())
    return [*filter(os.path.isfile, (files[descriptor] for descriptor in descriptors))]


def writes_in_place(descriptor: int) -> bool:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return flags & os.O_ACCMODE == os.O_WRONLY and not flags & os.O_APPEND


def of_file(file: int | str) -> Holding:
    status = os.stat(file)
    return Holding((status.st_dev, status.st_ino))


def _threads() -> Iterator[Holding]:
    for thread in threading.enumerate():
        if not private_python.is_needless_on_ranks(thread):
            yield Holding(thread, f"started a thread ({thread.name})")


def _children() -> Iterator[Holding]:
    for pid in {*proc.children()} - {private_python.resource_tracker()[0]}:
        yield Holding(pid, "started a process")


def _open_files() -> Iterator[tuple[int, Holding]]:
    _, pipe_to_tracker = private_python.resource_tracker()
    for descriptor, what in proc.open_files():
        if descriptor == pipe_to_tracker:
            continue
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            what = _KINDS.get(
                stat.S_IFMT(status.st_mode), what if status.st_nlink else "a temporary file"
            )
            # The null device and terminals keep no place, and drivers are looked for on their own.
            if not stat.S_ISCHR(status.st_mode):
                # An epoll or an eventfd has the inode of every other.
                identity = (status.st_dev, status.st_ino) if status.st_mode >> 12 else descriptor
                yield descriptor, Holding(identity, f"left {what} open")


def _shared_memory() -> Iterator[Holding]:
    progress_lock = private_python.progress_lock_address()
    for addresses, permissions, name in proc.memory_maps():
        address = addresses.start
        is_shared = permissions[1::2] == "ws" and address != progress_lock
        if is_shared and not (os.path.exists(name) and stat.S_ISCHR(os.stat(name).st_mode)):
            yield Holding(("map", address), f"mapped shared memory from {name}")
