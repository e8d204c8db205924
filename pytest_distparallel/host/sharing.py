"""Finds what forked ranks would share with one another, and could not make their own."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Set
from pathlib import Path

from pytest_distparallel.internals import of_start_up
from pytest_distparallel.rank.open_files import OpenFile, open_files, targets


def shared_by_fork(from_imports: Set[str]) -> Iterator[str]:
    """Describes each. `from_imports` has the targets of the descriptors that the tests opened."""
    logs = set(of_start_up.log_descriptors())
    streams = {target for descriptor, target in targets().items() if descriptor <= 2}
    for file in open_files():
        # pytest keeps copies of the standard streams, and a rank gets its own.
        if file.target in streams or file.descriptor == of_start_up.resource_tracker_descriptor():
            continue
        if what := _describe(file, file.target in from_imports, file.descriptor in logs):
            yield what
    yield from _shared_memory()


def _describe(file: OpenFile, from_imports: bool, is_log: bool) -> str | None:
    mode = file.status.st_mode
    # The null device and terminals keep no place, and drivers are looked for on their own.
    if file.can_be_reopened or stat.S_ISCHR(mode) or file.flags & getattr(os, "O_PATH", 0):
        return None
    if file.access == os.O_WRONLY and (is_log or file.flags & os.O_APPEND):
        return None
    if stat.S_ISREG(mode) and file.status.st_nlink and file.access == os.O_RDWR:
        # Whoever opened it: plugins keep reports, pipes and nameless files, but seldom a database.
        return f"{file.target}, which is open for reading and writing"
    if not from_imports:
        return None
    if stat.S_ISREG(mode):
        what = file.target if file.status.st_nlink else "a temporary file"
    else:
        what = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a pipe"}.get(
            stat.S_IFMT(mode), file.target
        )
    return f"{what}, which collection opened"


def _shared_memory() -> Iterator[str]:
    lines = []
    with contextlib.suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    for line in lines:
        addresses, permissions, _, _, _, *rest = line.split(maxsplit=5)
        if permissions[1::2] != "ws":
            continue
        name = "".join(rest)
        is_for_bars = int(addresses.partition("-")[0], 16) == of_start_up.progress_lock_address()
        if not is_for_bars and not Path(name).is_char_device():
            yield f"writable memory that is mapped from {name}"
