"""Hangs with a story to tell, and waits that only look like them. For two ranks."""

import concurrent.futures
import functools
import logging.handlers
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

PAUSE = 2


def all_reduce(x):
    dist.all_reduce(x)


def forward():
    all_reduce(torch.ones(1))


def backward():
    all_reduce(torch.ones(1))


def log_metrics():
    all_reduce(torch.ones(1))


def test_extra_call(world):
    if world.rank == 0:
        dist.broadcast(torch.ones(1), 0)
    else:
        dist.broadcast(torch.empty(1), 0)
    for step in range(4):
        forward()
        backward()
        if world.rank == 0 and step == 1:
            log_metrics()


def test_extra_call_in_another_group(world):
    other = dist.new_group()
    for step in range(4):
        dist.barrier(other)
        if step == 1 and world.rank:
            dist.barrier(other)
        dist.barrier(other)
        dist.barrier()


def test_ddp_with_a_hook(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    loss = model(torch.ones(2)).sum()
    if world.rank:
        loss.backward()


def test_ddp(world):
    models = [DistributedDataParallel(kind(2, 2)) for kind in (nn.Linear, nn.Embedding)]
    loss = models[0](torch.ones(2)).sum()
    if world.rank == 0:
        loss.backward()


def test_thread(world):
    group = dist.new_group()
    if world.rank == 0:
        threading.Thread(target=lambda: dist.barrier(group), name="saver", daemon=True).start()
    dist.recv(torch.ones(1), 1 - world.rank)


def test_deep(world, depth=40):
    if depth:
        test_deep(world, depth - 1)
    elif world.rank == 0:
        dist.barrier()


class Consumer(threading.Thread):
    def run(self):
        self.inbox = queue.SimpleQueue()
        self.inbox.get()


class Heartbeat(threading.Thread):
    def run(self):
        self.stop, self.beats = threading.Event(), []
        while not self.stop.wait(0.01):
            self.beats.append(time.time())
            logging.getLogger("heart").debug("beat %d", len(self.beats))


def poll_somewhere():
    while True:
        time.sleep(0.01)
        os.getloadavg()


def used(pool, use):
    use(pool)
    return pool


IDLE = {
    "listener": lambda: logging.handlers.QueueListener(queue.SimpleQueue()).start(),
    "mp_listener": lambda: logging.handlers.QueueListener(multiprocessing.Queue()).start(),
    "heartbeat": lambda: Heartbeat(daemon=True).start(),
    "named": lambda: threading.Thread(target=poll_somewhere, name="poller 1", daemon=True).start(),
    "consumer": lambda: Consumer(daemon=True).start(),
    "executor": lambda: used(
        concurrent.futures.ProcessPoolExecutor(1), lambda pool: pool.submit(int).result()
    ),
    "pool": lambda: used(multiprocessing.Pool(1), lambda pool: pool.apply(int)),
}


@pytest.mark.parametrize("helper", IDLE)
def test_idle(world, helper):
    kept = IDLE[helper]()
    if world.rank:
        dist.barrier()
    test_idle.kept = kept


@pytest.fixture
def store(world, dist_tmp_path):
    return dist.PrefixStore("job", dist.FileStore(str(dist_tmp_path / "store"), world.size))


def test_store(world, store):
    if world.rank == 0:
        store.set("redy", "1")
        dist.barrier()
    else:
        store.wait(["ready"])


def test_future(world):
    if world.rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(id).wait()


def test_bare_future(world):
    torch.futures.Future().wait() if world.rank else dist.barrier()


def test_after_an_error_on_every_rank(world):
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)
    if world.rank == 0:
        # Not a barrier: gloo's raises that error again if its thread still holds the failed call.
        dist.all_reduce(torch.ones(2))


def test_right_with_a_busy_pool(world):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        task = pool.submit(time.sleep, PAUSE)
        task.add_done_callback(lambda _: dist.send(torch.ones(1), 1 - world.rank))
        dist.recv(torch.ones(1), 1 - world.rank)


def test_right_with_a_key_from_a_child(world, store, dist_tmp_path):
    code = f"""import time, torch.distributed as dist; time.sleep({PAUSE})
dist.FileStore({str(dist_tmp_path / "store")!r}).set("job/ready", "1")"""
    child = world.rank or subprocess.Popen([sys.executable, "-c", code])
    store.get("ready")
    world.rank or child.wait()
    dist.barrier()


def test_right_with_a_store_that_times_out(world, store):
    with pytest.raises(RuntimeError):
        store.wait(["never"], timedelta(seconds=PAUSE))


def test_right_with_a_future_that_a_timer_completes(world):
    future = torch.futures.Future()
    threading.Timer(PAUSE, future.set_result, [1]).start()
    assert future.wait() == 1


def test_right_with_a_heartbeat_that_acts_at_last(world):
    def beat(then):
        for _ in range(10):
            time.sleep(PAUSE / 20)
        then[0]()

    send = functools.partial(dist.send, torch.ones(1), 1 - world.rank)
    (thread := threading.Thread(target=beat, args=([send],))).start()
    dist.recv(torch.ones(1), 1 - world.rank)
    thread.join()
