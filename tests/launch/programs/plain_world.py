"""A plugin for `torchrun -m pytest`: the `world` fixture, and a file of each rank's failures."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist


@pytest.fixture(scope="session")
def world():
    dist.init_process_group("gloo")
    yield SimpleNamespace(rank=dist.get_rank(), size=dist.get_world_size())
    dist.barrier()
    dist.destroy_process_group()


def pytest_runtest_logreport(report):
    with Path(f"outcomes{os.environ['RANK']}").open("a") as lines:
        print(report.head_line, report.outcome, file=lines)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    # torchrun would end the other rank as soon as one had exited with a failure.
    session.exitstatus = 0
