import contextlib
import os
import signal
import sys
import threading
import time
import unittest

import early
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def join(rank, folder, size=2):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)


def is_on_a_rank(rank):
    assert "pytest_distparallel.rank.serve" in sys.modules


def deadlock(rank, folder):
    join(rank, folder)
    dist.recv(torch.ones(1), 1 - rank)


def fail(rank, folder, how):
    join(rank, folder)
    if rank == 1 and how == "raises":
        assert rank == 0
    if rank == 1 and how == "crashes":
        os.kill(os.getpid(), signal.SIGSEGV)
    if rank == 0:
        dist.barrier()


def test_references_taken_before_the_plugin_loaded():
    early.on_two(is_on_a_rank)
    early.launch(is_on_a_rank)


@pytest.fixture(scope="session")
def spawning():
    mp.spawn(is_on_a_rank)
    yield
    mp.spawn(is_on_a_rank)


def test_from_a_fixture(spawning):
    pass


class TestCase(unittest.TestCase):
    def setUp(self):
        mp.spawn(is_on_a_rank)

    def test_from_set_up(self):
        pass


def test_function_of_a_later_module(tmp_path, monkeypatch):
    (tmp_path / "later.py").write_text("def work(rank, file): file.touch()")
    monkeypatch.syspath_prepend(tmp_path)
    mp.spawn(__import__("later").work, (tmp_path / "done",))
    assert (tmp_path / "done").exists()


def note(rank, results):
    is_on_a_rank(rank)
    results[rank] = rank


def test_manager():
    with mp.get_context("fork").Manager() as manager:
        results = manager.dict()
        mp.spawn(note, (results,), nprocs=2)
        assert dict(results) == {0: 0, 1: 1}


def two_worlds(rank, folder):
    (folder / str(rank // 2)).mkdir(exist_ok=True)
    join(rank % 2, folder / str(rank // 2), size=2 - rank // 2)
    dist.barrier()


def test_worlds_of_other_sizes(tmp_path):
    mp.spawn(two_worlds, (tmp_path,), nprocs=3)


@pytest.mark.parametrize("how", ["raises", "crashes", "returns"])
def test_second_worker(tmp_path, how):
    mp.spawn(fail, (tmp_path, how), nprocs=2)


def test_wrong_exception_is_expected(tmp_path):
    with pytest.raises(mp.ProcessRaisedException, match="something else"):
        mp.spawn(fail, (tmp_path, "raises"), nprocs=2)


@pytest.mark.xfail(raises=mp.ProcessRaisedException)
def test_xfail_names_torchs_exception(tmp_path):
    mp.spawn(fail, (tmp_path, "raises"), nprocs=2)


def test_deadlock(tmp_path):
    mp.spawn(deadlock, (tmp_path,), nprocs=2)


def test_deadlock_is_swallowed(tmp_path):
    with contextlib.suppress(BaseException):
        mp.spawn(deadlock, (tmp_path,), nprocs=2)


@pytest.mark.xfail(raises=mp.ProcessRaisedException)
def test_deadlock_is_not_the_expected_failure(tmp_path):
    mp.spawn(deadlock, (tmp_path,), nprocs=2)


def leave_open(rank, folder, call):
    join(rank, folder)
    if rank == 1:
        getattr(dist, call)(torch.ones(1), 0)
    dist.barrier()


@pytest.mark.parametrize("call", ["irecv", "isend"])
def test_open_transfer(tmp_path, call):
    mp.spawn(leave_open, (tmp_path, call), nprocs=2)


def sleep(rank):
    time.sleep(600)


@pytest.mark.timeout(2)
def test_overruns():
    mp.spawn(sleep)


@pytest.mark.timeout(2)
def test_overruns_after_its_workers():
    mp.spawn(is_on_a_rank)
    time.sleep(600)


def alone(rank):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def put(rank, queue):
    alone(rank)
    queue.put(rank)


def fill(rank, tensor):
    alone(rank)
    tensor.fill_(7)


def nothing(rank):
    pass


def test_left_queue():
    queue = mp.get_context("spawn").SimpleQueue()
    mp.spawn(put, (queue,))
    assert queue.get() == 0


def test_left_tensor():
    tensor = torch.zeros(1)
    mp.spawn(fill, (tensor,))
    assert tensor.item() == 7


def test_left_not_joined():
    assert mp.start_processes(alone, join=False, start_method="fork").join()


@pytest.mark.parametrize("turn", [1, 2])
def test_left_forked(turn):
    mp.start_processes(lambda rank: alone(rank), start_method="fork")


def tell_limits(rank):
    alone(rank)
    print(os.umask(0))


def test_left_reading_output(capfd):
    mp.spawn(tell_limits)
    assert capfd.readouterr().out.split()[-1].isdecimal()


def test_left_with_a_umask(request):
    before = os.umask(0o057)
    request.addfinalizer(lambda: os.umask(before))
    mp.spawn(tell_limits)


def test_left_unpicklable():
    with pytest.raises(Exception, match="local object"):
        mp.spawn(lambda rank: None)


def test_left_thread():
    thread = threading.Thread(target=mp.spawn, args=(nothing, (), 0))
    thread.start()
    thread.join()


@pytest.mark.world(1)
def test_left_on_a_rank():
    mp.spawn(nothing, nprocs=0)


mp.spawn(nothing, nprocs=0)
