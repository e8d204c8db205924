"""Spies on the standard library and torch, and writes down each call that the plugin makes."""

import builtins
import functools
import gc
import inspect
import json
import os
import pathlib
import random
import re
import signal
import socket
import sys
import sysconfig
import threading
import time
import zlib

import numpy.random
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.tensor import Shard, distribute_tensor

SPIED_ON = [
    *(os, os.path, time, threading, sys, signal, socket, json, zlib, re, gc, random, numpy.random),
    *(pathlib.Path, socket.socket),
    *(torch, dist, dist.distributed_c10d, torch.accelerator, torch.compiler),
]
FUNCTIONS = {type(f) for f in (lambda: None, len, str.join, functools.cache(int))}
LIBRARIES = (sysconfig.get_path("stdlib") + "/", os.path.dirname(torch.__file__) + "/", "<frozen")
PYTEST = ("/_pytest/", "/pluggy/")
# What torch calls in these is its own affair: wrappers pass a test's call on to the first two, and
# the others make up the roll call after a refusal, whose collectives are each in a wrapper.
PASSED_ON = {"_new_process_group_helper", "__init__", "wrapper", "get_world_size"}
write, frame_at = os.write, sys._getframe


def spy_on(function, name, log):
    def spy(*arguments, **keywords):
        frame, callee = frame_at(1), name
        while frame and (frame.f_code is spy.__code__ or is_library(frame.f_code.co_filename)):
            frame, callee = frame.f_back, frame.f_code.co_name
        module = frame.f_globals.get("__name__", "") if frame else ""
        # The simulated device stands in for torch's own code.
        is_ours = module.startswith("pytest_distparallel.") and ".sim." not in module
        if is_ours and callee not in PASSED_ON and module != "pytest_distparallel.world":
            write(log, f"{module}:{frame.f_lineno} called {name}\n".encode())
        elif module == __name__ and name == "time.sleep":
            write(log, b"the test called time.sleep\n")
        return function(*arguments, **keywords)

    return spy


def is_library(file):
    return file.startswith(LIBRARIES) and not any(part in file for part in PYTEST)


@pytest.fixture(scope="module", autouse=True)
def spies(world):
    log = os.open("calls", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    found = [(builtins, "open")]
    for owner in (*SPIED_ON, torch.get_device_module(world.device)):
        for name in dir(owner):
            value = inspect.getattr_static(owner, name, None)
            if type(value) in FUNCTIONS and name[0] != "_":
                found.append((owner, name))
    # torch's C++ asks this whenever Python reads a call's reduction.
    found.remove((torch.compiler, "is_exporting"))
    found += [(torch.Tensor, "numel"), (torch.Tensor, "element_size")]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in found:
            patch.setattr(
                owner, name, spy_on(getattr(owner, name), f"{owner.__name__}.{name}", log)
            )
        yield


def test_communicates(world):
    x, peer = torch.ones(2, device=world.device), 1 - world.rank
    group = dist.new_group()
    dist.all_reduce(x, group=group)
    dist.all_reduce(x, async_op=True).get_future().wait()
    functional.all_reduce(x, "sum", group).wait()
    dist.recv(x, peer) if world.rank else dist.send(x, peer)
    distribute_tensor(x, world.mesh(tp=-1), [Shard(0)]).full_tensor()
    time.sleep(0)


def test_leaves_things_to_put_back(world):
    import colorsys  # noqa: F401

    os.environ["LEFT_OVER"] = "1"
    del os.environ["LOCAL_RANK"]
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(1)
    random.seed(1)
    numpy.random.seed(1)
    os.chdir("/")
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def test_is_refused(world):
    output, x = torch.ones(1, device=world.device), torch.ones(5, device=world.device)
    with pytest.raises((ValueError, RuntimeError)):
        dist.all_gather([output] * 3, x)


def test_is_probed_until_it_is_proved_stuck(world):
    if world.rank == 0:
        dist.all_reduce(torch.ones(1, device=world.device))
