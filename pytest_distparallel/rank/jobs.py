"""Work that a test in the pytest process hands to ranks, as other harnesses' tests do."""

from __future__ import annotations

import functools
import logging
import os
import pickle
import sys
import unittest
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.rank.reimport import history, seeds
from pytest_distparallel.rank.reimport.fresh_start import CannotReimport, start_afresh
from pytest_distparallel.world import World

# Called on each rank with the rank's copy of the test, and a folder that all ranks share.
Work = Callable[[pytest.Item, World, Path], None]

_FILE = "job.pickle"
_REFUSAL = "ranks cannot stand in for these workers: "


@dataclass(frozen=True)
class Job:
    """Those harnesses pickle their arguments too. It goes by file, so messages stay JSON."""

    work: Work
    # What a new child of the pytest process would inherit. None stands for a removed variable.
    variables: Mapping[str, str | None]
    directory: str
    import_path: Sequence[str]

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


def do_job(item: pytest.Item, world: World, folder: Path, is_first: bool) -> None:
    __tracebackhide__ = True
    job: Job = pickle.loads((folder / _FILE).read_bytes())
    if is_first:
        _become_new_child(job)
        seeds.seed_by_chance()
        # There is none if conftest.py itself loaded this plugin.
        imports: Any = item.config.pluginmanager.get_plugin(history.PLUGIN_NAME)
        if imports:
            start_afresh(imports, job.variables)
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
