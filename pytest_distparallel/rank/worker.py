"""A rank in the role of another harness's worker: a new child of the pytest process."""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import sys
import time
import unittest
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.internals import of_python
from pytest_distparallel.rank.jobs import Job, take_job
from pytest_distparallel.rank.reimport import history, seeds
from pytest_distparallel.rank.reimport.fresh_start import start_afresh
from pytest_distparallel.world import World


def do_job(item: pytest.Item, world: World, folder: Path, is_first: bool) -> None:
    __tracebackhide__ = True
    job = take_job(folder)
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
    of_python.restart_warning_filters()
    # Nor do its log handlers, which would keep records from standard error.
    for handler in list(logging.root.handlers):
        if "pytest" in type(handler).__module__:
            logging.root.removeHandler(handler)
