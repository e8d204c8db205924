"""Tests that would notice the plugin, if it left a trace. All must pass."""

import gc
import os
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

PATIENCE = 30


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def transfer(x, send, receive):
    return (receive if dist.get_rank() else send)(x, 1 - dist.get_rank())


def batch(x):
    operation = dist.P2POp(dist.irecv if dist.get_rank() else dist.isend, x, 1 - dist.get_rank())
    for work in dist.batch_isend_irecv([operation]):
        work.wait()


def train(x):
    model = torch.nn.Linear(2, 2).to(x.device)
    model.register_buffer("x", x)
    torch.nn.parallel.DistributedDataParallel(model)(x).sum().backward()
    del model
    gc.collect()


CALLS = {
    "sync": dist.all_reduce,
    "waited": lambda x: dist.all_reduce(x, async_op=True).wait(),
    "polled": lambda x: poll(dist.all_reduce(x, async_op=True)),
    "dropped": lambda x: dist.all_reduce(x, async_op=True),
    "future": lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
    "callback": lambda x: dist.all_reduce(x, async_op=True).get_future().then(id).wait(),
    "functional": lambda x: functional.all_to_all_single(x, None, None, dist.group.WORLD).wait(),
    "transfer": lambda x: transfer(x, dist.send, dist.recv),
    "async_transfer": lambda x: transfer(x, dist.isend, dist.irecv).wait(),
    "batch": batch,
    "ddp": train,
}


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


# The level "all" does not allow work to be dropped.
DROPPED = pytest.param("dropped", marks=pytest.mark.world(checks="default"))


@pytest.mark.parametrize("call", [DROPPED if name == "dropped" else name for name in CALLS])
def test_tensor_is_freed(world, no_garbage_collection, call):
    # What torch imports on first use leaves the caller's frames in a cycle.
    CALLS[call](torch.ones(2, device=world.device))
    x = torch.ones(2, device=world.device)
    alive = weakref.ref(x.untyped_storage())
    CALLS[call](x)
    del x
    torch.get_device_module(world.device).synchronize()
    # The backend's own thread lets go a moment after the call is complete.
    deadline = time.monotonic() + PATIENCE
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert alive() is None


def test_no_thread_or_finder_of_ours_is_listed(world):
    assert threading.enumerate() == [threading.main_thread()]
    assert not [f for f in sys.meta_path if f.__module__.startswith("pytest_distparallel.")]


def test_a_rank_does_not_take_itself_for_its_child(world, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)


def test_a_work_written_in_python_keeps_the_methods_that_it_inherits(world):
    class Bare(dist.Work):
        pass

    with pytest.raises(RuntimeError, match="not implemented"):
        Bare().get_future()
