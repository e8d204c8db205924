"""A process's open descriptors, and how a forked rank gets its own place in each file it reads."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

_FOLDER = "/proc/self/fd"


def targets() -> dict[int, str]:
    """What each descriptor refers to, in the kernel's words. Only Linux tells."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(_FOLDER):
            with contextlib.suppress(OSError):
                found[int(name)] = os.readlink(f"{_FOLDER}/{name}")
    return found


class OpenFile(NamedTuple):
    descriptor: int
    target: str
    flags: int
    status: os.stat_result
    # None for what has no offset, such as a pipe.
    offset: int | None

    @property
    def access(self) -> int:
        return self.flags & os.O_ACCMODE

    @property
    def can_be_reopened(self) -> bool:
        mode = self.status.st_mode
        # Appending needs no offset of one's own, but a lock on the file does need a reopening.
        appends = self.access == os.O_WRONLY and bool(self.flags & os.O_APPEND)
        return (
            (self.access == os.O_RDONLY or appends)
            and self.offset is not None
            and (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
            and os.access(f"{_FOLDER}/{self.descriptor}", os.W_OK if appends else os.R_OK)
        )


def open_files() -> list[OpenFile]:
    """All but the standard streams, which a rank replaces."""
    files = []
    for descriptor, target in targets().items():
        offset = None
        with contextlib.suppress(OSError):
            offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            files.append(OpenFile(descriptor, target, flags, os.fstat(descriptor), offset))
    return [file for file in files if file.descriptor > 2]


def reopen(files: Iterable[OpenFile]) -> None:
    """Read on from the offsets in `files`, wherever other processes have moved the shared ones."""
    for file in files:
        if _is_still_open(file):
            # Unlike its name, this reaches a file that has been renamed or deleted.
            own = os.open(f"{_FOLDER}/{file.descriptor}", file.flags & ~os.O_NOFOLLOW)
            os.lseek(own, file.offset or 0, os.SEEK_SET)
            os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
            os.close(own)


def _is_still_open(file: OpenFile) -> bool:
    try:
        return os.path.samestat(os.fstat(file.descriptor), file.status)
    except OSError:
        return False
