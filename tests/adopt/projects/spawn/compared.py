"""Each test passes under torch's own spawn too. That is slow, so the cases are dense."""

import atexit
import json
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import warnings
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

SETTING = "as imported"
KEPT_OPEN = []
IMPORTED_BY = os.getpid()


def join(rank, folder, size=2):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)


def look_around(rank, folder, memory, lock):
    process = multiprocessing.current_process()
    seen = {
        "variable": os.environ.get("SET_BY_TEST"),
        "launcher": [name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if name in os.environ],
        "directory": os.getcwd(),
        "path": sys.path,
        "argv": sys.argv,
        "method": multiprocessing.get_start_method(),
        "threads": torch.get_num_threads(),
        "setting": SETTING,
        "imported": os.getpid() == IMPORTED_BY,
        "process": [process.daemon, process.name[:12], multiprocessing.parent_process().pid],
        "drawn": [random.random(), numpy.random.rand(), torch.rand(1).item()],
    }
    dist.init_process_group("gloo", rank=rank, world_size=2)
    total = torch.ones(1)
    dist.all_reduce(total)
    with lock:
        attached = SharedMemory(memory)
        attached.buf[rank] = int(total)
    print(f"said by {rank}")
    warnings.warn("hidden by default", DeprecationWarning, stacklevel=1)
    KEPT_OPEN.append(Path(folder, f"{rank}.json").open("w"))  # noqa: SIM115
    KEPT_OPEN[0].write(json.dumps(seen))
    threading.Timer(0.05, Path(folder, f"thread{rank}").touch).start()
    atexit.register(Path(folder, f"atexit{rank}").touch)
    sys.exit(0)


def test_what_a_worker_sees(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("MASTER_PORT", str(probe.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("SET_BY_TEST", "yes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--fast"])
    monkeypatch.setitem(globals(), "SETTING", "patched")
    memory, lock = SharedMemory(create=True, size=2), mp.get_context("spawn").Lock()
    assert mp.spawn(look_around, (tmp_path, memory.name, lock), nprocs=2, daemon=True) is None
    assert bytes(memory.buf[:2]) == b"\2\2"
    memory.unlink()
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert all(a != b for a, b in zip(first.pop("drawn"), second.pop("drawn"), strict=True))
    assert first == second
    assert first == {
        "variable": "yes",
        "launcher": [],
        "directory": str(tmp_path),
        "path": sys.path,
        "argv": sys.argv,
        "method": "spawn",
        "threads": torch.get_num_threads(),
        "setting": "as imported",
        "imported": True,
        "process": [True, "SpawnProcess", os.getpid()],
    }
    assert Path("thread1").exists()
    assert Path("atexit1").exists()


def raise_on_second(rank, folder):
    join(rank, folder)
    if rank == 1:
        Path(folder, "pid").write_text(str(os.getpid()))
        raise ValueError("no such widget")
    time.sleep(600)


def test_an_exception_is_caught(tmp_path):
    with pytest.raises(mp.ProcessRaisedException, match="ValueError: no such widget") as caught:
        mp.spawn(raise_on_second, (tmp_path,), nprocs=2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error).startswith("\n\n-- Process 1 terminated with the following error:\nTraceback")
    assert "in raise_on_second" in str(error)
    assert error.error_index == 1
    # Its name differs between versions of torch.
    pid = getattr(error, "error_pid", None) or error.pid
    assert pid == int((tmp_path / "pid").read_text())


def end(rank, how):
    if how == "signal":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "skip":
        pytest.skip("not here")
    sys.exit(3)


@pytest.mark.parametrize(
    ("how", "code", "name", "text"),
    [
        ("signal", -9, "SIGKILL", "signal SIGKILL"),
        ("exit", 3, None, "exit code 3"),
        ("skip", 1, None, "exit code 1"),
    ],
)
def test_an_exit_is_caught(how, code, name, text):
    with pytest.raises(mp.ProcessExitedException) as caught:
        mp.spawn(end, (how,))
    error = caught.value
    assert (error.error_index, error.exit_code, error.signal_name) == (0, code, name)
    assert str(error) == f"process 0 terminated with {text}"


def outlive_a_peer(rank, folder):
    join(rank, folder)
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        dist.barrier()
    time.sleep(1.5)
    Path(folder, "outlived").touch()


def test_a_peer_that_has_left_raises_in_the_others(tmp_path):
    mp.spawn(outlive_a_peer, (tmp_path,), nprocs=2)
    assert (tmp_path / "outlived").exists()
