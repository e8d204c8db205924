"""What a callback or a thread could do, as its code and its variables show."""

import functools
import logging.handlers
import os
import queue
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from inner_run import wait_for

from pytest_distparallel.comms import reachability

X, EVENT, SEEN, FUTURE = torch.ones(1), threading.Event(), [], torch.futures.Future()
OTHER = torch.zeros(1)


def halve(tensor):
    return torch.div(tensor, 2)


def set_a_flag(_):
    global FLAG
    FLAG = True


@pytest.mark.parametrize(
    ("callback", "can_signal"),
    [
        (lambda done: done.value()[0].div_(len(X)), False),
        (lambda done: X.copy_(halve(done.wait()[0])), False),
        (lambda done: done.value()[0] / dist.get_world_size(), False),
        (lambda _: EVENT.set(), True),
        (lambda _: OTHER.fill_(1), True),
        (lambda _: SEEN * 1, True),
        (lambda _: SEEN.append(1), True),
        (lambda _: FUTURE.set_result(1), True),
        (lambda _: dist.send(X, 1), True),
        (SEEN.append, True),
        (queue.SimpleQueue().put, True),
        (set_a_flag, True),
        (functools.partial(lambda act, _: act(), EVENT.set), True),
    ],
)
def test_callbacks(callback, can_signal):
    assert reachability.can_signal(callback, lambda tensor: tensor is X) == can_signal


class Monitor:
    def __init__(self, hooks=()):
        self.hooks, self.file = hooks, Path("alive")

    def beat(self):
        for hook in self.hooks:
            hook()
        self.file.write_text(f"{os.getpid()} at {time.time()}")


def meetings():
    yield dist.barrier()


def imports():
    import signal

    signal.alarm(1)


@pytest.mark.parametrize(
    ("later", "is_harmless"),
    [
        (lambda: print("alive", flush=True), True),
        (lambda: logging.getLogger().info("alive"), True),
        (lambda: SEEN.append(time.monotonic()), True),
        (lambda: os.environ.get("RANK"), True),
        (Monitor().beat, True),
        (Monitor([dist.barrier]).beat, False),
        (lambda: Monitor([EVENT.set]).beat(), False),
        (lambda: os._exit(1), False),
        (lambda: getattr(dist, SEEN[0])(), False),
        (functools.partial(list, meetings()), False),
        (imports, False),
    ],
)
def test_threads(later, is_harmless):
    assert only_keeps_time(later) == is_harmless


def test_a_log_handler_may_wake_a_thread(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.handlers.QueueHandler(queue.Queue())])
    assert not only_keeps_time(lambda: logging.info("alive"))


def only_keeps_time(later):
    class Heartbeat(threading.Thread):
        def __init__(self):
            super().__init__(daemon=True)
            self.stop = threading.Event()

        def run(self):
            while not self.stop.wait(60):
                later()

    (thread := Heartbeat()).start()
    try:
        wait_for(lambda: sys._current_frames()[thread.ident].f_code.co_name == "wait")
        return reachability.only_keeps_time(sys._current_frames()[thread.ident])
    finally:
        thread.stop.set(), thread.join()
