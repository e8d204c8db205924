"""What an xfail does and does not hide, on two ranks. A name begins with the right outcome."""

import ctypes
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

# Longer than the grace that ranks get once a test has failed.
SLOW = 2


@pytest.mark.xfail(raises=KeyError)
def test_failed_by_another_error_that_comes_later(world):
    time.sleep(SLOW * world.rank)
    raise ValueError("the real one") if world.rank else KeyError


@pytest.mark.world(timeout=2)
def test_failed_by_a_hang_beside_an_xfail_call(world):
    if world.rank:
        time.sleep(1000)
    pytest.xfail("only here")


def test_failed_by_an_error_that_reads_like_a_lost_peer(world):
    if world.rank:
        raise RuntimeError("Connection closed by peer")
    pytest.xfail("only here")


@pytest.mark.xfail("os.environ['RANK'] == '0'", reason="only here")
def test_failed_by_a_crash_on_the_rank_without_the_marker(world):
    if world.rank:
        os.abort()


def test_failed_by_an_error_after_a_lost_peer_was_handled(world):
    if world.rank == 0:
        pytest.xfail("only here")
    with pytest.raises(RuntimeError):
        dist.irecv(torch.ones(1), 0).wait(timedelta(milliseconds=50))
    raise RuntimeError("the real one")


@pytest.mark.xfail(strict=True)
def test_failed_by_a_strict_pass_beside_a_skip(world):
    if world.rank:
        pytest.skip("not here")


@pytest.mark.xfail("os.environ['RANK'] == '0'", reason="only here")
def test_xfailed_with_a_peer_that_loses_it_in_ddp(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    if world.rank == 0:
        time.sleep(0.5)
        os.abort()
    model(torch.ones(2)).sum().backward()


@pytest.mark.xfail(raises=KeyError)
@pytest.mark.world(init_process_group=False)
def test_xfailed_with_a_peer_that_loses_its_group(world):
    dist.init_process_group("gloo")
    try:
        {1: None}[world.rank]
        dist.barrier()
    finally:
        dist.destroy_process_group()


@pytest.mark.xfail
def test_xfailed_with_a_rank_that_stops_answering(world):
    if world.rank:
        threading.Timer(0.2, ctypes.PyDLL(None).usleep, [1_500_000]).start()
    time.sleep(0.5 - 0.5 * world.rank)
    raise ValueError


@pytest.mark.xfail(raises=KeyError)
@pytest.mark.world(timeout=4)
def test_xfailed_with_a_peer_that_waits_on_a_future(world):
    {1: None}[world.rank]
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


@pytest.fixture
def fails_to_end():
    yield
    raise OSError


def test_failed_by_a_teardown_after_a_skip(world, fails_to_end):
    pytest.skip("not now")


def test_skipped_by_a_late_skipif(world):
    raise AssertionError


def test_xfailed_by_a_late_marker_that_names_the_error(world):
    raise KeyError


def test_failed_despite_a_late_marker_that_names_another(world):
    raise ValueError


def test_xfailed_by_a_late_marker_without_running(world):
    os.abort()


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("case", [pytest.param("brief", marks=pytest.mark.world(timeout=99))])
def test_passed_at_the_size_in_its_name(world, case, request):
    assert f"world{world.size}" in request.node.name


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("case", [pytest.param("three", marks=pytest.mark.world(3))])
def test_error_for_two_sizes_at_once(case):
    raise AssertionError
