"""Files that several processes of a run write in turn, as each ends or imports the suite.

Under torchrun a rank is one process. Here it may be replaced, and the pytest process ends last,
with the same exit handlers and open files but perhaps with no results.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Generator, Iterable
from pathlib import Path

import pytest

from pytest_distparallel.launch import resources
from pytest_distparallel.launch.collection_watch import CollectionWatch

# A file's versions are held in memory.
_LARGEST = 1 << 26


class RanksFiles:
    """A pytest plugin."""

    def __init__(self, watch: CollectionWatch, has_results: bool) -> None:
        """`has_results` if this process has run tests, or the suite hears of reports here."""
        self._watch, self._has_results = watch, has_results
        self._held_after_collection = resources.snapshot()
        # Oldest first.
        self._versions: dict[Path, list[bytes]] = {}

    def remember(self, paths: Iterable[str | Path]) -> None:
        """When the ranks that wrote them have ended."""
        for path in map(Path, paths):
            if content := _content_of(path):
                versions = self._versions.setdefault(path, [])
                versions[:] = [*(each for each in versions if each not in content), content]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        atexit.register(self._before_exit_handlers)
        try:
            return (yield)
        finally:
            # This hook may also report on the whole run, which no rank knows of.
            self._put_back(only_if_shorter=True)
            self.remember(list(self._versions))

    def _before_exit_handlers(self) -> None:
        self._watch.after_exit_handlers.callback(self._tell_of_lost_versions)
        self._watch.after_exit_handlers.callback(self._put_back, only_if_shorter=False)
        if self._has_results:
            return
        opened = set(resources.descriptors_since(self._watch.held_before))
        # No rank has those of a script that goes on after `pytest.main`.
        opened -= set(resources.descriptors_since(self._held_after_collection))
        for descriptor in opened:
            with contextlib.suppress(OSError):
                if _has_been_written_by_another(descriptor):
                    with open(os.devnull, "wb") as null:
                        os.dup2(null.fileno(), descriptor)

    def _put_back(self, only_if_shorter: bool) -> None:
        if self._has_results:
            return
        for path, (*_, last) in self._versions.items():
            if (content := _content_of(path)) is None or last in content:
                continue
            if len(content) < len(last) or not only_if_shorter:
                with contextlib.suppress(OSError):
                    path.write_bytes(last)

    def _tell_of_lost_versions(self) -> None:
        for path, versions in self._versions.items():
            content = _content_of(path)
            if lost := [each for each in versions if content is not None and each not in content]:
                folder = Path(tempfile.mkdtemp(prefix="distparallel-overwritten-"))
                for number, version in enumerate(lost, 1):
                    (folder / f"{number}-{path.name}").write_bytes(version)
                told = f"{path} was written again by a later process of the run"
                print(f"distparallel: {told}; what it held is in {folder}", file=sys.stderr)


def _content_of(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST:
            return path.read_bytes()
    return None


def _has_been_written_by_another(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    is_file = stat.S_ISREG(status.st_mode) and resources.writes_in_place(descriptor)
    return is_file and status.st_size != os.lseek(descriptor, 0, os.SEEK_CUR)
