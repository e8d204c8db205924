"""What watching finds and what it leaves alone, in forked workers, which start at once."""

import multiprocessing
import os
import socket
import stat
import time
from pathlib import Path

import psutil
import pytest
import test_script as script
import torch
import torch.distributed as dist
from test_launchers import elastic_launch

FORK = multiprocessing.get_context("fork")


def start(store, name, target=script.work, ranks=(0, 1)):
    workers = [FORK.Process(target=target, args=(rank, store, name)) for rank in ranks]
    for worker in workers:
        worker.start()
    return workers


def exit_codes(workers):
    for worker in workers:
        worker.join()
    return [worker.exitcode for worker in workers]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.mark.parametrize(
    "name",
    ["race", "other_format", "other_size", "never_waited", "unmatched", "deadlock", "old_request"],
)
def test_finding(name, store):
    """Though the test itself looks at nothing."""
    exit_codes(start(store, name))


def test_explained(store):
    assert exit_codes(start(store, "skips_a_call")) == [0, 0]


@pytest.mark.parametrize("name", ["correct", "slow_peer", "times_out", "second_world"])
def test_passes(name, store):
    assert exit_codes(start(store, name)) == [0, 0]


@pytest.mark.parametrize("name", ["skips_a_call", "fails_before_its_wait"])
def test_passes_expecting_a_failure(name, store):
    assert exit_codes(start(store, name)) != [0, 0]


def test_passes_killing_its_workers(store):
    workers = start(store, "sleeps")
    while not (Path("asleep0").exists() and Path("asleep1").exists()):
        time.sleep(0.01)
    time.sleep(1)
    workers[0].terminate()
    workers[0].join()
    workers[1].kill()
    assert exit_codes(workers) == [-15, -9]


def test_passes_stopping_its_workers(store):
    workers = start(store, "unmatched_until_it_is_stopped")
    while not (Path("asleep0").exists() and Path("asleep1").exists()):
        time.sleep(0.01)
    for worker in workers:
        worker.terminate()
    assert exit_codes(workers) == [0, 0]


def serve(rank, store, names):
    """One world for all tasks, or with a store of its own, one for that task."""
    for own_store, name in iter(names[rank].recv, None):
        if own_store and dist.is_initialized():
            dist.destroy_process_group()
        if not dist.is_initialized():
            script.work(rank, own_store or store, "correct")
        getattr(script, name)(rank)
        if own_store:
            dist.destroy_process_group()
        names[rank].send("done")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    ours, theirs = zip(FORK.Pipe(), FORK.Pipe(), strict=True)
    workers = start(tmp_path_factory.mktemp("pool") / "store", theirs, serve)
    yield ours
    for end in ours:
        end.send(None)
    exit_codes(workers)


@pytest.mark.parametrize("name", ["race", "correct", "race again", "unmatched", "correct again"])
def test_in_a_pool(name, pool, store):
    for end in pool:
        end.send((store if name in ("unmatched", "correct again") else None, name.split()[0]))
    assert [end.recv() for end in pool] == ["done", "done"]


def test_passes_after_a_restart(monkeypatch):
    # Or gloo would find the first attempt's addresses in the agent's store.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    elastic_launch("dies_the_first_time", restarts=1)


def test_passes_with_worlds_at_once(store):
    """Mixed up, their calls would not pair."""
    first, second = start(f"{store}1", "correct", ranks=[0]), start(store, "times_out", ranks=[1])
    first += start(f"{store}1", "correct", ranks=[1])
    second += start(store, "times_out", ranks=[0])
    assert exit_codes(first + second) == [0] * 4


def in_turn(rank, port, last):
    for size, name in ((2, "correct"), (1, "correct"), (2, "correct"), (2, last)):
        if rank < size:
            url = f"tcp://127.0.0.1:{port.pop()}" if size == 2 else f"file://{os.getcwd()}/alone"
            dist.init_process_group("gloo", url, rank=rank, world_size=size)
            getattr(script, name)(rank)
            dist.destroy_process_group()


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def test_passes_with_worlds_in_turn(store):
    assert exit_codes(start(free_ports(3), "correct", in_turn)) == [0, 0]


def test_deadlock_in_a_later_world(store):
    exit_codes(start(free_ports(3), "deadlock", in_turn))


def test_deadlock_beside_another_world(store):
    """Nothing will come through the queue, and the other world would sleep on."""
    start(store, "deadlock"), start(f"{store}1", "sleeps")
    try:
        FORK.SimpleQueue().get()
    except Exception:
        pytest.skip("the interrupt was caught")


@pytest.mark.xfail(reason="known", strict=True)
def test_expected_race(store):
    exit_codes(start(store, "race"))


@pytest.mark.xfail(raises=ValueError)
def test_race_is_not_the_expected_failure(store):
    exit_codes(start(store, "race"))
    raise ValueError


def test_race_with_a_cleared_environment(store, monkeypatch):
    for name in os.environ.keys() - {"GLOO_SOCKET_IFNAME", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    exit_codes(start(store, "race"))


def with_a_loader(rank, store, name):
    script.work(rank, store, "correct")
    for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
        getattr(script, name)(rank)


def test_deadlock_after_a_worker_has_forked(store):
    exit_codes(start(store, "deadlock", with_a_loader))


@pytest.mark.parametrize("name", ["correct", "deadlock"])
def test_as_rank_0(name, store):
    workers, stock = start(store, name, ranks=[1]), dist.Work.wait
    try:
        script.work(0, store, name)
    finally:
        dist.destroy_process_group()
    assert exit_codes(workers) == [0]
    assert dist.Work.wait is not stock


def test_passes_with_a_lone_group_of_its_own(store):
    stock = dist.Work.wait
    script.work(0, store, "race", size=1)
    dist.destroy_process_group()
    assert dist.Work.wait is stock
    assert "distparallel" not in str(stock)


@pytest.mark.world(1, init_process_group=False)
def test_deadlock_in_the_forks_of_a_rank(store):
    start(store, "deadlock")
    FORK.SimpleQueue().get()


def test_passes_with_a_private_channel():
    address = Path(os.environ["DISTPARALLEL_WATCHER"])
    assert address.is_socket()
    assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700
    (watcher,) = (
        process
        for process in psutil.process_iter(["cmdline"])
        if f", {os.getpid()}, " in (line := " ".join(process.info["cmdline"] or ()))
        if "watch.service" in line
    )
    assert not watcher.net_connections("inet")
    assert watcher not in psutil.Process().children()
