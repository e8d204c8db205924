"""Ranks that wait for child processes, for longer than the patience with a standstill. For two."""

import concurrent.futures
import fcntl
import multiprocessing
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel.verdict.waiting import QUIET_PATIENCE

LONG = QUIET_PATIENCE + 2


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def python(source):
    return [sys.executable, "-Sc", source]


def spinner(seconds):
    return python(f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass")


def a_grandchild():
    subprocess.run(python(f"import subprocess; subprocess.run({spinner(LONG)})"), check=True)


def short_lived_children():
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        subprocess.run(spinner(0.05), check=True)


def a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(spin, [LONG])


def a_child_that_a_thread_polls():
    def poll():
        child = subprocess.Popen(spinner(LONG))
        while child.poll() is None:
            time.sleep(0.05)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(poll).result()


@pytest.mark.parametrize(
    "work", [a_grandchild, short_lived_children, a_pool, a_child_that_a_thread_polls]
)
def test_peer_in_a_collective(world, work):
    if world.rank:
        work()
    dist.barrier()


def test_peer_at_a_file_lock(world, dist_tmp_path):
    with (dist_tmp_path / "lock").open("w") as lock:
        if world.rank:
            fcntl.flock(lock, fcntl.LOCK_EX)
        dist.barrier()
        a_grandchild() if world.rank else fcntl.flock(lock, fcntl.LOCK_EX)


def test_sleeping_child(world):
    if world.rank:
        subprocess.run(spinner(0.2), check=True)
        poll = "import os, time\nwhile not os.path.exists('seen'): time.sleep(0.1)"
        subprocess.run(python(poll), check=True)
    dist.barrier()


@pytest.mark.world(2, timeout=LONG)
def test_endless_child(world):
    if world.rank:
        subprocess.run(spinner(1000), check=True)
    dist.barrier()


def test_deadlock_beside_a_busy_child(world):
    with subprocess.Popen(spinner(1000)):
        dist.recv(torch.ones(1), 1 - world.rank)
