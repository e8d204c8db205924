"""Work that a test in the pytest process hands to ranks, as other harnesses' tests do."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import unittest
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_distparallel.world import World

# Called on each rank with the rank's copy of the test, and a folder that all ranks share.
Work = Callable[[pytest.Item, World, Path], None]

_FILE = "job.pickle"


@dataclass(frozen=True)
class Job:
    """Those harnesses pickle their arguments too. It goes by file, so messages stay JSON."""

    work: Work
    # What a new child of the pytest process would inherit. None stands for a removed variable.
    variables: Mapping[str, str | None]
    directory: str
    import_path: Sequence[str]


def leave_job(pickled: bytes, folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True)
    (folder / _FILE).write_bytes(pickled)


def do_job(item: pytest.Item, world: World, folder: Path, is_first: bool) -> None:
    __tracebackhide__ = True
    job: Job = pickle.loads((folder / _FILE).read_bytes())
    if is_first:
        _become_new_child(job)
    try:
        job.work(item, world, folder)
    except unittest.SkipTest as skip:
        pytest.skip(str(skip))


def _become_new_child(job: Job) -> None:
    os.chdir(job.directory)
    sys.path[:] = job.import_path
    for name, value in job.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # pytest's filters, which may turn warnings into errors, do not reach a child process.
    warnings.simplefilter("default")
    # Nor do its log handlers, which would keep records from standard error.
    for handler in list(logging.root.handlers):
        if "pytest" in type(handler).__module__:
            logging.root.removeHandler(handler)
