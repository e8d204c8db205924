"""Ways for a test to go wrong on two ranks. test_faults.py has what each must report."""

import ctypes
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

HERE = Path(__file__).parent


@pytest.fixture
def leaves_a_trace(world):
    yield
    (HERE / f"torn-down-{world.rank}").touch()


def test_assert_while_the_other_waits(world, leaves_a_trace):
    assert [world.rank] != [1]  # at fault
    dist.barrier()  # waits


def test_every_rank_fails_alike(world):
    raise ValueError("everywhere")


def test_segfault(world):
    if world.rank == 1:
        print("last words", end="")
        ctypes.string_at(0)  # at fault
    dist.barrier()  # waits


def test_exit_zero(world):
    if world.rank == 1:
        os._exit(0)  # at fault


def test_killed(world):
    dist.all_reduce(torch.ones(2))  # at fault
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def test_skip_beside_a_failure(world):
    if world.rank == 0:
        pytest.skip("not here")
    raise AssertionError("but here")


def test_skip_beside_a_barrier(world):
    if world.rank == 0:
        pytest.skip("not here")
    dist.barrier()  # waits


def test_omitted_collective(world):
    for _ in range(4 - world.rank):
        dist.all_reduce(torch.ones(8))  # waits


def test_raises_on_one_rank(world):
    with pytest.raises(ValueError):
        if world.rank == 0:
            raise ValueError
        dist.broadcast(torch.ones(1), 0)  # waits


def test_receive_cycle(world):
    dist.recv(torch.ones(2), 1 - world.rank)  # waits


def test_unmatched_send(world):
    if world.rank == 0:
        dist.send(torch.ones(2), 1, tag=7)  # waits


def test_different_collectives(world):
    dist.barrier() if world.rank else dist.all_reduce(torch.ones(2))  # waits


def test_different_shapes(world):
    dist.all_reduce(torch.ones(8 if world.rank else 800))  # at fault


def test_different_dtypes_of_one_size(world):
    dist.all_reduce(torch.ones(8, dtype=torch.int32 if world.rank else torch.float32))  # at fault


def test_wrong_order_across_groups(world):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: 1 if world.rank else -1]:
        dist.barrier(group)  # waits


def test_omitted_new_group(world):
    if world.rank == 0:
        dist.new_group([0, 1])  # waits


def test_omitted_functional_collective(world):
    if world.rank == 0:
        functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD).wait()  # waits


def test_unfinished_send(world):
    if world.rank == 0:
        dist.isend(torch.ones(2), 1)  # at fault


def test_successor_is_clean(world):
    x = torch.full((2,), float(world.rank + 5))
    dist.recv(x, 0) if world.rank else dist.send(x, 1)
    assert x.tolist() == [5, 5]


@pytest.mark.world(timeout=2)
def test_deadline_with_the_gil_held(world):
    if world.rank == 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ctypes.PyDLL(None).sleep(1000)  # at fault
    dist.barrier()  # waits


@pytest.mark.world(timeout=2)
def test_deadline_when_stopped(world):
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)  # at fault
        time.sleep(1000)


@pytest.fixture
def hangs():
    time.sleep(1000)


@pytest.mark.world(timeout=2)
def test_deadline_in_a_fixture(hangs):
    raise AssertionError


@pytest.mark.xfail(reason="crashes", strict=True)
def test_expected_crash(world):
    if world.rank == 0:
        os.abort()


class TestBase:
    def test_inherited(self, world):
        dist.barrier()


class TestDerived(TestBase):
    test_inherited, test_inherited_again = None, TestBase.test_inherited
