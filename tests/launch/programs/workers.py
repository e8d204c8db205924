"""Tests that call mp.spawn."""

import atexit
import ctypes
import os
import threading

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from saving import OUT, assert_alike, save, write_natively

KEPT = []


def compare(rank, store, what):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    assert_alike(torch.rand(3).tolist() if what == "draws" else list(set("abcdefghijklmnop")))


@pytest.mark.parametrize("what", ["draws", "order"])
def test_ranks_agree(tmp_path, what):
    mp.spawn(compare, (tmp_path / "store", what), nprocs=2)


def leave_work(rank):
    KEPT.append(open(OUT / f"rows{rank}", "w"))  # noqa: SIM115
    KEPT[-1].write("row")
    write_natively(f"native{rank}")
    atexit.register(save, f"atexit{rank}")
    threading.Thread(target=save, args=(f"thread{rank}", "saved", 0.5)).start()


def test_work_is_finished_when_spawn_returns():
    mp.spawn(leave_work)
    assert len(list(OUT.iterdir())) == 4


def crash_at_exit(rank):
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.abort, None, None)


def test_crash_at_exit_is_raised():
    with pytest.raises(mp.ProcessExitedException, match="SIGABRT"):
        mp.spawn(crash_at_exit)


def leave_at_once(rank):
    atexit.register(os.abort)
    os._exit(0)


def test_sudden_exit_runs_no_handler():
    mp.spawn(leave_at_once)
