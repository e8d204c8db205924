"""A rank in the role of another harness's worker: a new child of the pytest process."""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import sys
import time
import unittest

import pytest

from pytest_distparallel.compat import private_python
from pytest_distparallel.protocol.messages import RunTest
from pytest_distparallel.rank import seeds
from pytest_distparallel.rank.jobs import Job, Worker


def stand_in_for(session: pytest.Session, order: RunTest) -> pytest.Item:
    """A worker has collected nothing, and pytest makes a report only for a test."""
    name = order.test.rpartition("::")[2]
    return pytest.Function.from_parent(session, name=name, callobj=do_job)


def do_job(job: Job, worker: Worker) -> None:
    __tracebackhide__ = True
    try:
        job.work(worker)
    except unittest.SkipTest as skip:
        pytest.skip(str(skip))


def become_new_child(job: Job, rank: int) -> None:
    seeds.seed(job.seed + rank)
    os.chdir(job.directory)
    sys.path[:] = job.import_path
    os.umask(job.umask)
    for kind, limits in job.limits.items():
        # macOS reports some that it then refuses.
        with contextlib.suppress(ValueError):
            resource.setrlimit(kind, limits)
    for name, value in job.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    time.tzset()
    # pytest's filters, which may turn warnings into errors, do not reach a child process.
    private_python.restart_warning_filters()
    # Nor do its log handlers, which would keep records from standard error.
    for handler in list(logging.root.handlers):
        if "pytest" in type(handler).__module__:
            logging.root.removeHandler(handler)
