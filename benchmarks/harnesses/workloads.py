"""The same tests, written for each harness, with the outcomes that they should have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from benchmarks.harnesses.memory import MARK

_IMPORTS = "import os, time, pytest, torch, torch.distributed as dist\n"
_ALL_REDUCE = "x = torch.ones(3); dist.all_reduce(x); assert x[0] == dist.get_world_size()"

# Gives tests that are written for this plugin what they need under `torchrun -m pytest`.
_TORCHRUN_CONFTEST = """
import pytest, torch.distributed as dist

@pytest.fixture(scope="session")
def world():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()
"""

_PROCESS_PER_TEST = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class Test(MultiProcessTestCase):
    world_size = 4

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def body(self):
        store = dist.FileStore(self.file_name, 4)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=4)
        {body}
        dist.destroy_process_group()
"""

_PROCESS_PER_CLASS = """
from torch.testing._internal.common_distributed import MultiProcContinuousTest

class Test(MultiProcContinuousTest):
    world_size = 4

    @classmethod
    def backend_str(cls, *device):
        return "gloo"

    def body(self):
        {body}
"""

_READING_RANK = """
RANK = int(os.environ["RANK"])

@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()

def sum_of_ranks():
    total = torch.tensor([RANK])
    dist.all_reduce(total)
    return total.item()
"""

# The files show that every worker ran to its end.
_SPAWNING = f"""
import torch.multiprocessing as mp

def worker(rank, folder):
    dist.init_process_group("gloo", f"file://{{folder}}/store", rank=rank, world_size=4)
    {_ALL_REDUCE}
    dist.destroy_process_group()
    (folder / f"{{rank}}.done").touch()

def launch(folder):
    mp.spawn(worker, args=(folder,), nprocs=4)
    assert len(list(folder.glob("*.done"))) == 4
"""

_DTENSOR = """
import unittest
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.common_distributed import skip_if_lt_x_gpu
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

class Test(DTensorTestBase):
    world_size = 4
    device_type = "cpu"
    backend = "gloo"

    def check(self, function, placement, error):
        whole = torch.randn(8, 8)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [placement])
        self.assertEqual(function(sharded).full_tensor(), function(whole) + error)
"""


@dataclass(frozen=True)
class Workload:
    files: Mapping[str, str]
    tests: int
    # By id, the outcome of each test that should not pass.
    unusual: Mapping[str, str] = field(default_factory=dict)


def for_torchrun(workload: Workload) -> Workload:
    return replace(workload, files={**workload.files, "conftest.py": _TORCHRUN_CONFTEST})


def with_a_pause(workload: Workload) -> Workload:
    """Memory peaks at the last test. Without a pause there, samples miss a faster run's peak."""
    pause = _IMPORTS + "def test_pause(world):\n    dist.barrier(); time.sleep(1)"
    return Workload({**workload.files, "test_pause.py": pause}, workload.tests + 1)


def needing_plugins(workload: Workload, plugins: Sequence[str]) -> Workload:
    """One more test, which fails on a rank that has not loaded these."""
    source = f"""
def test_plugins(world, pytestconfig):
    assert all(map(pytestconfig.pluginmanager.has_plugin, {plugins!r}))
"""
    return Workload({**workload.files, "test_plugins.py": source}, workload.tests + 1)


_CPU_TIMES = """
import json

def test_cpu_times(world):
    import psutil

    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() == 0:
        times = []
        for each in psutil.process_iter(["environ"]):
            if (each.info["environ"] or {{}}).get({mark!r}) == os.environ[{mark!r}]:
                main = sum(sum(thread[1:]) for thread in each.threads() if thread.id == each.pid)
                times.append([each.pid, each.pid in pids, main, sum(each.cpu_times()[:2])])
        with open("cpu_times", "a") as file:
            print(json.dumps(times), file=file)
    dist.barrier()
"""


def between_cpu_times(workload: Workload) -> Workload:
    """A first and a last test note each process's pid, whether it is a rank, and its CPU time.

    That is the seconds of its main thread, and of all its threads.
    """
    source = _IMPORTS + _CPU_TIMES.format(mark=MARK)
    # pytest runs files in the order of their names.
    files = {**workload.files, "test_-first.py": source, "test_last.py": source}
    return Workload(files, workload.tests + 2)


def functions(files: int, each: int, body: str = _ALL_REDUCE) -> Workload:
    tests = "".join(f"\ndef test_{index}(world):\n    {body}\n" for index in range(each))
    return Workload({f"test_{index}.py": _IMPORTS + tests for index in range(files)}, files * each)


def _classes(template: str, files: int, each: int) -> Workload:
    tests = "".join(
        f"\n    def test_{index}(self):\n        self.body()\n" for index in range(each)
    )
    source = _IMPORTS + template.format(body=_ALL_REDUCE) + tests
    return Workload({f"test_{index}.py": source for index in range(files)}, files * each)


def multi_process_test_case(tests: int) -> Workload:
    return _classes(_PROCESS_PER_TEST, 1, tests)


def multi_proc_continuous_test(files: int, each: int) -> Workload:
    return _classes(_PROCESS_PER_CLASS, files, each)


def written_for_torchrun(count: int) -> Workload:
    """Every fourth test fails on every rank, after its all-reduce."""
    failing = range(1, count, 4)
    tests = "".join(
        f"\ndef test_{index}():\n    assert sum_of_ranks() == {7 if index in failing else 6}\n"
        for index in range(count)
    )
    unusual = {f"test_rank.py::test_{index}": "failed" for index in failing}
    return Workload({"test_rank.py": _IMPORTS + _READING_RANK + tests}, count, unusual)


def mp_spawn(count: int) -> Workload:
    tests = "".join(
        f"\ndef test_{index}(tmp_path):\n    launch(tmp_path)\n" for index in range(count)
    )
    return Workload({"test_spawn.py": _IMPORTS + _SPAWNING + tests}, count)


def dtensor_test_base(count: int) -> Workload:
    operations = ("x + x", "x @ x", "x.sum(0)", "x.softmax(1)", "x.t().relu()", "x.view(-1, 8, 1)")
    placements = ("Shard(0)", "Shard(1)", "Replicate()")
    # Decorator, error and outcome.
    special = {
        6: ("@skip_if_lt_x_gpu(8)", 0, "skipped"),
        12: ("@unittest.expectedFailure", 1, "xfailed"),
        18: ("", 1, "failed"),
    }
    source, unusual = _IMPORTS + _DTENSOR, {}
    for number in range(count):
        decorator, error, outcome = special.get(number, ("", 0, "passed"))
        turn, index = divmod(number, len(operations))
        source += f"""
    {decorator}
    @with_comms
    def test_{number:02}(self):
        self.check(lambda x: {operations[index]}, {placements[turn % len(placements)]}, {error})
"""
        if number in special:
            unusual[f"test_dtensor.py::Test::test_{number:02}"] = outcome
    return Workload({"test_dtensor.py": source}, count, unusual)


def floor(count: int) -> Workload:
    """All the all-reduces in one test: what is left if a test costs nothing."""
    loop = f"for _ in range({count}):\n        {_ALL_REDUCE}"
    return functions(1, 1, loop)


def empty(count: int, fixture: str = "world") -> Workload:
    """Notes when the first and the last test ran."""
    source = f"""
@pytest.mark.parametrize("index", range({count}))
def test_empty(index, {fixture}):
    if index in (0, {count - 1}) and os.environ.get("RANK", "0") == "0":
        with open("times", "a") as file:
            print(time.time(), file=file)
"""
    return Workload({"test_empty.py": _IMPORTS + source}, count)


_GPT_TEST = """
from torch.distributed.device_mesh import init_device_mesh
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard

@pytest.fixture(scope="session")
def mesh(world):
    return init_device_mesh("cpu", (dist.get_world_size(),))

@pytest.mark.parametrize("label", LABELS)
def test_training(mesh, label):
    if dist.get_rank() == 0:
        with open("times", "a") as times, open("labels", "a") as labels:
            print(time.time(), file=times)
            print(label, file=labels)
    config, device = GPTConfig.fitting(tp=4), torch.device("cpu")
    model, batch = make_model(config, device), make_batch(config, device)
    shard(model, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss_fn(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def gpt_training(count: int) -> Workload:
    """Notes when each test starts."""
    return Workload({"test_gpt.py": f"{_IMPORTS}\nLABELS = range({count}){_GPT_TEST}"}, count)


def gpt_training_at(levels: list[str]) -> Workload:
    """The same, with one test at each of these levels of checks in turn."""
    labels = f"""
LABELS = [
    pytest.param(level, marks=pytest.mark.world(checks=level), id=str(index))
    for index, level in enumerate({levels})
]"""
    return Workload({"test_gpt.py": _IMPORTS + labels + _GPT_TEST}, len(levels))


FAULTS = {
    "assert on one rank": "assert world.rank != 1; dist.barrier()",
    "segfault": "world.rank == 1 and ctypes.string_at(0); dist.barrier()",
    "os._exit(0)": "world.rank == 1 and os._exit(0); dist.barrier()",
    "skip beside a failure": "world.rank == 0 and pytest.skip(); assert world.rank != 1",
    "omitted collective": "world.rank != 1 and dist.barrier()",
    "receive cycle": "dist.recv(torch.ones(1), world.rank ^ 1)",
    "mismatched collectives": "dist.barrier() if world.rank else dist.all_reduce(torch.ones(1))",
}


def faults(bodies: list[str], prelude: str = "pass") -> Workload:
    """Notes when each fault happens, and when its verdict comes."""
    note = """
def note(name):
    if os.environ.get("RANK", "0") == "0":
        with open(name, "a") as file:
            print(time.time(), file=file)
"""
    tests = "".join(
        f"""
def test_{index}(world):
    {prelude}
    dist.barrier(); note("faults")
    {body}
"""
        for index, body in enumerate(bodies)
    )
    conftest = """
def pytest_runtest_logreport(report):
    if report.failed:
        note("verdicts")
"""
    files = {
        "conftest.py": _IMPORTS + note + conftest,
        "test_faults.py": f"{_IMPORTS}import ctypes\n{note}{tests}",
    }
    unusual = {f"test_faults.py::test_{index}": "failed" for index in range(len(bodies))}
    return Workload(files, len(bodies), unusual)


ENDLESS = {
    "test_endless.py": _IMPORTS
    + "def test_endless(world):\n    dist.barrier(); open('running', 'w').close(); time.sleep(999)"
}
