"""A job that puts a rank in the role of another harness's worker: a new child of pytest."""

from __future__ import annotations

import functools
import logging
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_distparallel.compat import private_python
from pytest_distparallel.rank.jobs import Work, Worker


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

    def __call__(self, worker: Worker) -> None:
        __tracebackhide__ = True
        if worker.is_new:
            worker.seed(self.seed + worker.world.rank)
            _become_new_child(self)
        self.work(worker)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling the work imports its modules, which must wait for the worker's variables.
        return vars(self) | {"work": functools.partial(_unpickle_and_do, pickle.dumps(self.work))}


def _become_new_child(job: Job) -> None:
    os.chdir(job.directory)
    sys.path[:] = job.import_path
    for name, value in job.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # pytest's filters, which may turn warnings into errors, do not reach a child process.
    private_python.restart_warning_filters()
    # Nor do its log handlers, which would keep records from standard error.
    for handler in list(logging.root.handlers):
        if "pytest" in type(handler).__module__:
            logging.root.removeHandler(handler)


def _unpickle_and_do(pickled: bytes, worker: Worker) -> None:
    __tracebackhide__ = True
    work: Work = pickle.loads(pickled)
    work(worker)
