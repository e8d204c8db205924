"""Work that a test in the pytest process hands to ranks, as other harnesses' tests do."""

from __future__ import annotations

import functools
import os
import pickle
import resource
import unittest
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.world import World

# Called on each rank with the rank's copy of the test, and a folder that all ranks share.
Work = Callable[[pytest.Item, World, Path], None]

_FILE = "job.pickle"
_REFUSAL = "ranks cannot stand in for these workers: "


class CannotReimport(Exception):
    """A module has the old value of a variable, and fails when it is imported for the new one."""


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _limits() -> dict[int, tuple[int, int]]:
    kinds = (kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_"))
    return {kind: resource.getrlimit(kind) for kind in kinds}


@dataclass(frozen=True)
class Job:
    """Those harnesses pickle their arguments too. It goes by file, so messages stay JSON."""

    work: Work
    # What a new child of the pytest process would inherit. None stands for a removed variable.
    variables: Mapping[str, str | None]
    directory: str
    import_path: Sequence[str]
    umask: int = field(default_factory=_umask)
    limits: Mapping[int, tuple[int, int]] = field(default_factory=_limits)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling the work imports its modules, which must wait for the worker's variables.
        return vars(self) | {"work": functools.partial(_unpickle_and_do, pickle.dumps(self.work))}


def _unpickle_and_do(pickled: bytes, item: pytest.Item, world: World, folder: Path) -> None:
    __tracebackhide__ = True
    try:
        work: Work = pickle.loads(pickled)
    except CannotReimport as error:
        pytest.skip(f"{_REFUSAL}{error}")
    work(item, world, folder)


def refusal_in(skip: unittest.SkipTest) -> str | None:
    """In the pytest process: why the ranks gave a job back before they began it, if they did."""
    return str(skip).partition(_REFUSAL)[2] or None


def leave_job(pickled: bytes, folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True)
    (folder / _FILE).write_bytes(pickled)


def take_job(folder: Path) -> Job:
    job: Job = pickle.loads((folder / _FILE).read_bytes())
    return job
