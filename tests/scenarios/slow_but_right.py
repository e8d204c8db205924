"""Correct tests that look stuck for much longer than --dist-stall. All must pass."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

PAUSE = 0.7


def test_sleeps(world):
    time.sleep(PAUSE * world.rank)
    dist.barrier()


def test_computes(world):
    end = time.monotonic() + PAUSE * world.rank
    while time.monotonic() < end:
        torch.ones(200, 200) @ torch.ones(200, 200)
    dist.barrier()


def test_sleeps_with_a_receive_posted(world):
    if world.rank == 0:
        reply = dist.irecv(torch.ones(1), 1)
        time.sleep(PAUSE)
        dist.send(torch.ones(1), 1)
        reply.wait()
    else:
        dist.recv(torch.ones(1), 0)
        dist.send(torch.ones(1), 0)


def test_waits_on_a_thread(world):
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, PAUSE * world.rank).result()
        dist.barrier()


def test_a_timer_sends_later(world):
    timer = threading.Timer(PAUSE, dist.send, (torch.ones(1), 1 - world.rank))
    timer.start()
    dist.irecv(torch.ones(1), 1 - world.rank).wait()
    timer.join()


def test_receives_from_any_source(world):
    for _ in range(2):
        time.sleep(PAUSE / 2 * world.rank)
        dist.send(torch.ones(1), 0) if world.rank else dist.recv(torch.ones(1))
    dist.send(torch.ones(1), 0) if world.rank else dist.recv(torch.ones(4), 1)


def test_very_large_transfer(world):
    x = torch.ones(100_000_000)
    dist.recv(x, 0) if world.rank else dist.send(x, 1)
    dist.all_reduce(x)
    assert x[-1] == 2


def test_shapes_that_differ_only_in_layout(world):
    dist.all_reduce(torch.ones((2, 4) if world.rank else (8,)))


def test_a_refused_call_on_one_rank(world):
    if world.rank == 0:
        with pytest.raises((ValueError, RuntimeError)):
            dist.all_gather([torch.ones(1)] * 2, torch.ones(5))


def test_a_mode_sees_none_of_the_tracking(world):
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            raise AssertionError(function)

    x = torch.ones(1)
    with Refusing():
        work = dist.group.WORLD.allreduce([x])
    work.wait()


def test_a_daemon_lives_as_long_as_it_should(world):
    start = ["sh", "-c", "sleep 1000 >/dev/null & echo $!"]
    daemon = psutil.Process(int(subprocess.check_output(start, start_new_session=True)))
    time.sleep(0.1)
    assert daemon.status() != psutil.STATUS_ZOMBIE
    daemon.kill()
    daemon.wait(60)


def test_heavily_loaded_machine(world):
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-Sc", "while True: pass"]))
            stack.callback(hog.kill)
        end = time.monotonic() + 2 * PAUSE
        go_on = torch.ones(1)
        while go_on:
            dist.all_reduce(torch.ones(1_000_000))
            go_on.fill_(time.monotonic() < end)
            dist.broadcast(go_on, 0)


def test_timed_wait(world):
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.irecv(torch.ones(1), 1).wait(timedelta(seconds=PAUSE))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="set_timeout came with torch 2.9")
def test_group_with_a_timeout(world):
    group = dist.new_group()
    if world.rank == 0:
        group.set_timeout(timedelta(seconds=PAUSE))
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(torch.ones(1), group=group)


def test_monitored_barrier(world):
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="failed to pass monitoredBarrier"):
            dist.monitored_barrier(timeout=timedelta(seconds=PAUSE))


def test_compiled_code_around_collectives(world, recwarn):
    @torch.compile(backend="eager")
    def step(x):
        x = x + 1
        dist.all_reduce(x, async_op=True).wait()
        return x * 2

    assert step(torch.ones(2)).tolist() == [8, 8]
    assert not [warning for warning in recwarn if "get_ident" in str(warning.message)]
