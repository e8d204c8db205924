"""torchrun's variables: whether they are set, and whether collection depended on them."""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import dataclass
from types import FrameType
from typing import Any

_NAMES = frozenset(
    [
        "RANK",
        "LOCAL_RANK",
        "GROUP_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
    ]
)


def for_rank(
    rank: int, size: int, local_rank: int, local_size: int, machine: int
) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
        "GROUP_RANK": str(machine),
    }


@dataclass(frozen=True)
class Torchrun:
    """This process's place among those that torchrun started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    machine: int
    address: str

    @classmethod
    def detect(cls) -> Torchrun | None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        try:
            rank, size, local_rank, local_size, machine = (int(os.environ[name]) for name in names)
            return cls(rank, size, local_rank, local_size, machine, os.environ["MASTER_ADDR"])
        except (KeyError, ValueError):
            return None


class ReadWatch:
    """Notes the first read of such a variable. Forked ranks would all inherit that one answer."""

    def __init__(self) -> None:
        self.first_read: tuple[str, str, int] | None = None
        self.other_names: set[str] = set()
        self.earlier_threads = set(threading.enumerate())
        self._original: Any = type(os.environ)
        original, note, other_names = self._original, self._note, self.other_names

        def read(environ: Any, name: str) -> Any:
            if name in _NAMES:
                note(name, sys._getframe(1))
            elif name != "PYTEST_CURRENT_TEST":
                other_names.add(name)
            return original.__getitem__(environ, name)

        self._watching: Any = type(original.__name__, (original,), {"__getitem__": read})
        if not isinstance(os.environ, dict):
            os.environ.__class__ = self._watching

    def stop(self) -> None:
        if type(os.environ) is self._watching:
            os.environ.__class__ = self._original

    def _note(self, name: str, frame: FrameType | None) -> None:
        while frame is not None and _package_of(frame) in ("os", "collections", "_collections_abc"):
            if frame.f_code.co_name in ("copy", "__iter__"):
                return
            frame = frame.f_back
        if frame is None or self.first_read is not None:
            return
        if _package_of(frame) not in ("torch", "pytest_distparallel"):
            self.first_read = name, frame.f_code.co_filename, frame.f_lineno


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
