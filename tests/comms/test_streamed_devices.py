"""Deadlocks on a device where wait() returns at once and the host blocks later."""

import pytest

# Stands in for a GPU: a wait only queues the work, and synchronize() is what blocks.
CONFTEST = """
    import torch, torch.distributed as dist
    from pytest_distparallel import Device

    def pytest_distparallel_device():
        return Device("toy", backend="gloo", torch_type="cpu", asynchronous=True)

    def pytest_distparallel_rank_setup():
        stream, block = [], dist.Work.wait

        def synchronize():
            while stream:
                block(stream.pop(0))

        dist.Work.wait = lambda work: stream.append(work)
        torch.cpu.synchronize = synchronize
"""
TESTS = """
    import time, torch, torch.distributed as dist

    def test_omitted(world):
        if world.rank == 0:
            dist.all_reduce(torch.ones(2))
            torch.cpu.synchronize()

    def test_never_synchronized(world):
        if world.rank == 0:
            dist.all_reduce(torch.ones(2))

    def test_slow_host_with_work_queued(world):
        x = torch.ones(1)
        if world.rank == 0:
            dist.recv(x, 1)
            time.sleep(1)
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        else:
            time.sleep(0.5)
            dist.send(x, 0)
            dist.all_reduce(torch.ones(1))
        torch.cpu.synchronize()
"""


@pytest.fixture(scope="module")
def run(module_project):
    module_project.write(conftest=CONFTEST, test_streams=TESTS)
    return module_project.run("--dist-world-size=2", "--dist-stall=0.1")


def test_a_host_that_blocks_in_synchronize_is_diagnosed(run):
    text = run.cases["test_omitted"].text
    assert text.startswith("deadlock: no rank can proceed")
    assert "rank 0  waits in a device synchronize, behind all_reduce #1" in text


def test_queued_work_is_charged_to_the_test_that_queued_it(run):
    text = run.cases["test_never_synchronized"].text
    assert text.startswith("deadlock: no rank can proceed")
    assert "test_streams.py:11" in text


def test_a_busy_host_is_not_a_waiting_one(run):
    assert run.outcomes["test_slow_host_with_work_queued"] == "passed"
