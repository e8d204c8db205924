"""Work that a test in the pytest process hands to ranks, as other harnesses' tests do."""

from __future__ import annotations

import functools
import os
import pickle
import resource
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_distparallel.rank.shutdown import Shutdown
from pytest_distparallel.world import World

_FILE = "job.pickle"


@dataclass(frozen=True)
class Worker:
    """What a job has of the rank that it runs on."""

    world: World
    # All ranks share it.
    folder: Path
    shutdown: Shutdown


Work = Callable[[Worker], None]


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
    # Of rank 0's random generators. The other ranks count on from it.
    seed: int
    umask: int = field(default_factory=_umask)
    limits: Mapping[int, tuple[int, int]] = field(default_factory=_limits)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling the work imports its modules, which must wait for the worker's variables.
        return vars(self) | {"work": functools.partial(_unpickle_and_do, pickle.dumps(self.work))}


def _unpickle_and_do(pickled: bytes, worker: Worker) -> None:
    __tracebackhide__ = True
    work: Work = pickle.loads(pickled)
    work(worker)


def leave_job(pickled: bytes, folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True)
    (folder / _FILE).write_bytes(pickled)


def take_job(folder: Path) -> Job:
    job: Job = pickle.loads((folder / _FILE).read_bytes())
    return job
