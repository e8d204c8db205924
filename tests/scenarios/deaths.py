"""Tests of fault tolerance, on four ranks. The name of each says how it must end."""

import os
import signal
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist


def may_die(*ranks):
    return pytest.mark.world(4, may_die=ranks)


def total(world, group=None):
    x = torch.tensor([world.rank], device=world.device)
    dist.all_reduce(x, group=group)
    return x.item()


def kill(world, rank, how=lambda: os.kill(os.getpid(), signal.SIGKILL)):
    """Returns once the rank has gone. The others find out on gloo, which survives an error."""
    watch = dist.new_group(backend="gloo")
    assert total(world) == 6
    dist.barrier(watch)
    if world.rank == rank:
        how()
    with pytest.raises(RuntimeError):
        dist.recv(torch.zeros(1), rank, watch)
    return [other for other in range(world.size) if other != rank]


def regroup(survivors):
    return dist.new_group(survivors, use_local_synchronization=True)


def start_again(world, survivors):
    dist.destroy_process_group()
    dist.init_process_group(world.backend, rank=survivors.index(world.rank), world_size=3)


@pytest.fixture(scope="module")
def wider():
    yield


@may_die(1)
@pytest.mark.parametrize("how", [os.abort, lambda: os._exit(0)], ids=["abort", "exit"])
def test_passed_survivors_regroup(world, wider, how):
    assert total(world, regroup(kill(world, 1, how))) == 5


@may_die(0)
def test_passed_without_the_first_rank(world):
    assert total(world, dist.new_group(kill(world, 0))) == 6


@may_die(0, 1, 2, 3)
def test_passed_with_a_new_default_group(world):
    start_again(world, kill(world, 0))
    assert total(world) == 6
    world.assert_same(dist.get_world_size())


@may_die(1)
def test_passed_all_hear_of_it_in_a_collective(world):
    group = dist.new_group(backend="gloo")
    dist.barrier(group)
    if world.rank == 1:
        sys.exit("leaving")
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1 << 16), group=group)


@may_die(2)
def test_passed_killed_by_a_peer(world):
    watch = dist.new_group(backend="gloo")
    dist.barrier(watch)
    # The victim says when: that the barrier is over on rank 0 does not mean that it is on rank 2.
    pid = torch.tensor(os.getpid())
    if world.rank == 2:
        dist.send(pid, 0, watch)
        time.sleep(1000)
    if world.rank == 0:
        dist.recv(pid, 2, watch)
        os.kill(pid.item(), signal.SIGKILL)


@may_die(1)
def test_passed_nobody_dies(world):
    assert total(world) == 6


@may_die(1)
def test_failed_survivor_is_wrong(world):
    assert total(world, regroup(kill(world, 1))) == 6


@may_die(1)
def test_failed_another_rank_dies(world):
    kill(world, 2)


@may_die(0, 1, 2, 3)
def test_failed_all_die(world):
    os._exit(0)


@may_die(1)
def test_failed_assertion_on_a_rank_that_then_dies(world, request):
    if world.rank == 1:
        request.addfinalizer(lambda: os._exit(0))
    assert world.rank != 1


@may_die(1)
def test_failed_survivor_hangs(world):
    group = regroup(kill(world, 1))
    total(world, group)
    if world.rank != 3:
        total(world, group)


@may_die(1)
def test_failed_survivor_hangs_in_a_new_default_group(world):
    start_again(world, kill(world, 1))
    if world.rank != 3:
        total(world)


@may_die(1)
def test_failed_survivor_waits_for_the_dead_to_make_a_group(world):
    kill(world, 1)
    dist.new_group(backend="gloo")


@may_die(1)
def test_failed_survivors_disagreed_before_the_death(world):
    group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if world.rank else torch.float32), group=group)
    kill(world, 1)


@pytest.mark.world(2, may_die=[1])
def test_failed_the_dead_rank_disagreed(world):
    group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if world.rank else torch.float32), group=group)
    dist.barrier(group)
    if world.rank == 1:
        os._exit(0)


@may_die(1)
@pytest.mark.parametrize("module", [sys, os], ids=["sys", "os"])
def test_failed_exit_in_place_of_a_failure(world, module):
    try:
        assert world.rank != 1
    finally:
        if world.rank == 1:
            sys.exit() if module is sys else os._exit(0)


class Mismatch(AssertionError):
    pass


@pytest.mark.world(2, may_die=[1])
def test_failed_exit_on_a_thread_after_judging_an_error(world):
    def work():
        try:
            raise ConnectionError("injected")
        except ConnectionError as error:
            raise Mismatch("another error was expected") from error
        finally:
            os._exit(0)

    if world.rank == 1:
        ThreadPoolExecutor().submit(work).exception()


@pytest.fixture
def checked(world):
    yield
    assert world.rank != 1


@pytest.mark.world(2, may_die=[1])
@pytest.mark.parametrize("module", [sys, os], ids=["sys", "os"])
def test_failed_teardown_before_one_that_exits(world, request, module):
    if world.rank == 1:
        request.addfinalizer(lambda: sys.exit() if module is sys else os._exit(0))
    request.getfixturevalue("checked")


@pytest.mark.world(2, may_die=[1])
class TestCase(unittest.TestCase):
    def test_failed_case_whose_clean_up_exits(self):
        if dist.get_rank() == 1:
            self.addCleanup(os._exit, 0)
        self.assertNotEqual(dist.get_rank(), 1)


@may_die(1)
def test_passed_exit_while_handling_an_error(world):
    def leave():
        try:
            raise ConnectionError("injected")
        except ConnectionError:
            os._exit(1)

    kill(world, 1, leave)


@may_die(4)
def test_error_no_such_rank(world):
    pass


@pytest.mark.world(4)
def test_passed_afterwards(world):
    assert total(world) == 6
