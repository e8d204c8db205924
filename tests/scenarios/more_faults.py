"""Faults on four ranks, whose handling does not depend on the start method."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist


def test_one_of_four_omits(world):
    for _ in range(3 if world.rank == 1 else 4):
        dist.all_reduce(torch.ones(8))  # waits


def test_dtensor_in_a_subgroup(world):
    # Here, so that ranks which are spawned for the other tests are spared the seconds.
    from torch.distributed.tensor import Shard, distribute_tensor

    x = distribute_tensor(torch.ones(4), world.mesh(dp=2, tp=2)["tp"], [Shard(0)])
    if world.rank != 3:
        x.full_tensor()  # waits


def test_pipeline(world):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = PipelineStage(torch.nn.Linear(2, 2), world.rank, world.size, world.device)
    schedule = ScheduleGPipe(stage, 4)
    for _ in range(1 if world.rank == 0 else 2):
        schedule.step(*[torch.ones(4, 2)] * (world.rank == 0))  # waits


def test_lost_peer_is_wrapped(world):
    try:
        os._exit(1) if world.rank == 3 else dist.barrier()
    except RuntimeError as error:
        raise ValueError("a stage failed") from error


def test_ddp(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    if world.rank != 0:
        model(torch.ones(2)).sum().backward()  # waits


def test_receive_from_nobody(world):
    if world.rank == 0:
        dist.recv(torch.ones(1))  # waits


def test_different_reductions(world):
    op = dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(2), op)  # at fault


def test_transfer_too_large(world):
    if world.rank == 0:
        dist.send(torch.ones(64), 1)
    elif world.rank == 1:
        dist.recv(torch.ones(2), 0)  # at fault


def test_failure_while_others_sleep(world):
    assert world.rank != 2  # at fault
    time.sleep(1000)


def test_values_differ(world):
    rank = world.rank
    assert rank == -1


def test_system_exit(world):
    if world.rank == 3:
        sys.exit(0)  # at fault


def test_forked_child_cannot_speak_for_its_rank(world):
    if (child := os.fork()) == 0:
        raise KeyError
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    raise ValueError("the rank itself")


@pytest.fixture
def fails_to_start(world):
    assert world.rank != 1


def test_setup_error(fails_to_start):
    dist.barrier()  # waits


@pytest.fixture
def fails_to_end(world):
    yield
    assert world.rank != 1


def test_teardown_error(fails_to_end):
    dist.barrier()


@pytest.fixture
def never_ends():
    yield
    time.sleep(1000)


@pytest.mark.world(timeout=2)
def test_failure_with_endless_teardown(world, never_ends):
    raise ValueError("the real cause")


class TestScopeEndsAtAnOrdinaryTest:
    @pytest.fixture(scope="class")
    @classmethod
    def fails_later(cls, world):
        yield
        raise ValueError(f"ending on {world.rank}")

    def test_before_the_end(self, fails_later):
        dist.barrier()

    def test_ordinary_at_the_end(self):
        assert not dist.is_initialized()


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_failed_subtest(world, subtests):
    for index in range(2):
        with subtests.test(index=index):
            assert (index, world.rank) != (1, 2)


@pytest.mark.xfail(reason="one rank", strict=True)
def test_expected_failure(world):
    assert world.rank != 1


@pytest.mark.xfail(reason="stuck")
def test_expected_deadlock(world):
    if world.rank:
        dist.barrier()


@pytest.mark.xfail(raises=ValueError)
def test_crash_is_not_the_expected_exception(world):
    os._exit(3)


@pytest.mark.xfail(strict=True, reason="was broken")
def test_strict_unexpected_pass(world):
    dist.barrier()


def test_xfail_call_hides_no_failure(world):
    if world.rank == 0:
        pytest.xfail("here")
    time.sleep(2)
    assert world.rank != 1


def test_read_error_is_no_lost_peer(world):
    if world.rank == 0:
        pytest.xfail("here")
    assert world.rank != 1, "Connection reset by peer"


def test_thread_is_stuck(world):
    if world.rank == 0:
        ThreadPoolExecutor().submit(dist.recv, torch.ones(1), 1).result()


@pytest.mark.world(2, init_process_group=False)
def test_tags_after_a_bare_initialisation(world):
    dist.init_process_group()
    (dist.recv if world.rank else dist.send)(torch.ones(1), 1 - world.rank, tag=world.rank + 1)


class TestTeardownAfterAnExpectedFailure:
    @pytest.fixture(scope="class")
    @classmethod
    def problems(cls, world):
        yield (found := [])
        assert not found

    @pytest.mark.xfail
    def test_records_a_problem(self, problems):
        problems.append("one")
        raise ValueError

    def test_comes_after(self, problems):
        assert not problems


def test_flood(world):
    if world.rank == 0:
        print("the start")
        for _ in range(1600):
            print("x" * 65535)
        print("the end")
        raise ValueError
