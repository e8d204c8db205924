"""Work that a test in the pytest process hands to ranks, as other harnesses' tests do."""

from __future__ import annotations

import pickle
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_distparallel.protocol.messages import RunTest
from pytest_distparallel.rank.shutdown import Shutdown
from pytest_distparallel.world import World


def stand_in_for(session: pytest.Session, order: RunTest) -> pytest.Item:
    """A worker has collected nothing, and pytest makes a report only for a test."""
    name = order.test.rpartition("::")[2]
    return pytest.Function.from_parent(session, name=name, callobj=do_job)


def do_job(job: Work, worker: Worker) -> None:
    __tracebackhide__ = True
    try:
        job(worker)
    except unittest.SkipTest as skip:
        pytest.skip(str(skip))


_FILE = "job.pickle"


@dataclass(frozen=True)
class Worker:
    """What a job has of the rank that it runs on."""

    world: World
    # All ranks share it.
    folder: Path
    shutdown: Shutdown
    # Whether this is the rank's first job.
    is_new: bool
    # Seeds the generators, with a seed that is not the user's.
    seed: Callable[[int], None]


Work = Callable[[Worker], None]


def leave_job(pickled: bytes, folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True)
    (folder / _FILE).write_bytes(pickled)


def take_job(folder: Path) -> Work:
    job: Work = pickle.loads((folder / _FILE).read_bytes())
    return job
