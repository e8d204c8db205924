"""The conftest.py of owning.py."""

import os
import shutil
import tempfile

from saving import OUT, save

GATHERED = []


def pytest_configure(config):
    config.scratch = tempfile.mkdtemp(dir=OUT)


def pytest_sessionfinish(session):
    assert os.path.isdir(session.config.scratch)
    save(f"gathered{os.environ.get('RANK', '0')}", repr(GATHERED))


def pytest_unconfigure(config):
    shutil.rmtree(config.scratch)
