"""Its collection leaves nothing behind, so the ranks are forks."""

import atexit
import gzip
import logging.handlers
import multiprocessing
import random
import tempfile
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.distributed as dist
from saving import OUT, Saver, assert_alike, save, write_natively

KEPT = []
DRAWS = {"random": random.random, "numpy": numpy.random.rand, "torch": lambda: float(torch.rand(1))}


@pytest.mark.parametrize("generator", DRAWS)
def test_coin_on_each_rank(world, generator):
    assert_alike(DRAWS[generator]())


def test_missing_broadcast(world):
    assert_alike(torch.nn.Linear(4, 4).weight.tolist())


def test_missing_all_reduce(world):
    model = torch.nn.Linear(4, 1)
    torch.nn.init.ones_(model.weight)
    model(torch.randn(2, 4)).sum().backward()
    assert_alike(model.weight.grad.tolist())


def test_order_of_a_set(world):
    assert_alike(list(set("abcdefghijklmnop")))


def test_seeded(world):
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    assert_alike([draw() for draw in DRAWS.values()])


def test_open_files(world):
    KEPT.append(open(OUT / f"text{world.rank}", "w"))  # noqa: SIM115
    KEPT.append(gzip.open(OUT / f"rows{world.rank}.gz", "wt"))  # noqa: SIM115
    for file in KEPT[-2:]:
        file.write("row")
    KEPT.append(archive := zipfile.ZipFile(OUT / f"archive{world.rank}.zip", "w"))
    archive.writestr("member", "row")
    write_natively(f"native{world.rank}")


def test_buffered_log(world):
    handler = logging.handlers.MemoryHandler(
        9, target=logging.FileHandler(OUT / f"log{world.rank}")
    )
    logging.getLogger("kept").addHandler(handler)
    logging.getLogger("kept").warning("row")


def test_exit_handlers(world):
    atexit.register(save, f"atexit{world.rank}")
    KEPT.append(folder := tempfile.TemporaryDirectory(dir=OUT))
    weakref.finalize(folder, save, f"finalize{world.rank}")
    KEPT.append(Saver(f"del{world.rank}"))


def test_exit_handler_that_raises(world):
    atexit.register(int, "only reported")


def test_child_process(world):
    arguments = f"child{world.rank}", "saved", 0.5
    multiprocessing.get_context("fork").Process(target=save, args=arguments).start()


def test_executor(world):
    KEPT.append(ThreadPoolExecutor(1))
    KEPT[-1].submit(save, f"executor{world.rank}", after=0.5)


def test_daemon_thread(world):
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def test_slow_thread(world):
    threading.Thread(target=save, args=(f"thread{world.rank}", "saved", 3.5 * world.rank)).start()


def test_odd_properties(world, record_property, record_testsuite_property):
    record_property("cycle", cycle := {"$message": (1, 2)})
    cycle["again"] = cycle
    record_property("keys", {1: (2, None), "$message": "Stop"})
    record_testsuite_property("loss", 1.5)


@pytest.fixture
def slow_teardown(world):
    yield
    save(f"teardown{world.rank}", after=5.5)
    dist.barrier()
    save(f"after_barrier{world.rank}")


def test_failure_before_a_slow_teardown(world, slow_teardown):
    assert world.rank == 0


def test_stops_the_run(world, request):
    request.session.shouldfail = "the loss diverged"


def test_must_not_run(world):
    save("too far")
