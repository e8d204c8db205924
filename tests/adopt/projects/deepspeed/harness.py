"""A stand-in for DeepSpeed's test classes: the same attributes, and a launcher of its own."""

import inspect
import multiprocessing
import os
import tempfile
from types import SimpleNamespace

import pytest
import torch.distributed as dist

DEVICES = 4


def get_accelerator():
    return SimpleNamespace(is_available=lambda: True, device_count=lambda: DEVICES)


def _init_distributed(dist_backend, **keywords):
    deepspeed.is_initialised = True
    dist.init_process_group(dist_backend, **keywords)


deepspeed = SimpleNamespace(init_distributed=_init_distributed, is_initialised=False)


class DistributedExec:
    world_size = 2
    backend = "gloo"
    init_distributed = True
    set_dist_env = True
    requires_cuda_env = True
    reuse_dist_env = False
    exec_timeout = 600

    def _launch(self, function, request, size=None):
        names = [n for n in inspect.signature(function).parameters if n in request.fixturenames]
        arguments = {name: request.getfixturevalue(name) for name in names}
        sizes = size or arguments.get("world_size", self.world_size)
        for size in [sizes] if isinstance(sizes, int) else sizes:
            if size > DEVICES:
                pytest.skip("too few devices")
            self._launch_procs(size, lambda: function(**arguments))

    def _launch_procs(self, size, work):
        context = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as folder:
            shared = size, f"file://{folder}/store", work
            workers = [
                context.Process(target=self._dist_run, args=(r, *shared)) for r in range(size)
            ]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        codes = {worker.exitcode for worker in workers}
        assert codes <= {0, 77}
        if 77 in codes:
            pytest.skip("a worker skipped")

    def _dist_run(self, rank, size, store, work):
        os.environ.update(OWN_HARNESS="1", GLOO_SOCKET_IFNAME="lo")
        if self.set_dist_env:
            os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
        if self.init_distributed:
            deepspeed.init_distributed(self.backend, init_method=store, rank=rank, world_size=size)
            dist.barrier()
        try:
            work()
        except pytest.skip.Exception:
            raise SystemExit(77) from None


class DistributedFixture(DistributedExec):
    is_dist_fixture = True
    # Makes the class a fixture, until pytest 8.4.
    _pytestfixturefunction = pytest.fixture(scope="function")

    def __call__(self, request):
        self._launch(self.run, request)


class DistributedTest(DistributedExec):
    is_dist_test = True

    def __call__(self, request):
        mark = request.node.get_closest_marker("world_size")
        self._launch(getattr(self, request.node.originalname), request, mark and mark.args[0])
