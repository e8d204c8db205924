"""Each launcher runs a script's ranks, once correct and once deadlocked."""

import multiprocessing
import socket
import subprocess
import sys

import pytest
import test_script as script
import torch.multiprocessing as mp

each_script = pytest.mark.parametrize("name", ["correct", "deadlock"])


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun(port, *arguments):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, *arguments], check=True
    )


@each_script
def test_torchrun(name, port):
    # A deadlock must not be started again and again.
    torchrun(port, "--max-restarts=100", script.__file__, name)


@each_script
def test_accelerate(name, port):
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    launch = [sys.executable, "-m", "accelerate.commands.launch", *options]
    subprocess.run([*launch, script.__file__, name], check=True)


def elastic_launch(name, restarts=0):
    from torch.distributed import launcher

    config = launcher.LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=2,
        run_id="scenario",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=restarts,
        start_method="fork" if restarts else "spawn",
    )
    launcher.elastic_launch(config, script.under_a_launcher)(name)


@each_script
def test_elastic_launch(name):
    elastic_launch(name)


@each_script
def test_processes(name, tmp_path):
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=script.work, args=(r, tmp_path / "s", name)) for r in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]


def work_and_tell(rank, store, name, results):
    script.work(rank, store, name)
    results.put(rank)


@each_script
def test_spawn_with_a_queue(name, tmp_path):
    results = mp.get_context("spawn").SimpleQueue()
    mp.spawn(work_and_tell, (tmp_path / "s", name, results), nprocs=2)
    assert {results.get(), results.get()} == {0, 1}


@each_script
@pytest.mark.world(2, init_process_group=False)
def test_script_on_each_rank(name):
    subprocess.run([sys.executable, script.__file__, name], check=True)
