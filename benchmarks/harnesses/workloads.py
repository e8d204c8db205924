"""The same tests, written for each harness."""

from __future__ import annotations

_IMPORTS = "import os, time, pytest, torch, torch.distributed as dist\n"
_ALL_REDUCE = "x = torch.ones(3); dist.all_reduce(x); assert x[0] == dist.get_world_size()"

# Gives tests that are written for this plugin what they need under `torchrun -m pytest`.
TORCHRUN_CONFTEST = """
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
    def backend_str(cls):
        return "gloo"

    def body(self):
        {body}
"""


def functions(
    files: int, each: int, body: str = _ALL_REDUCE, fixture: str = "world"
) -> dict[str, str]:
    tests = "".join(f"\ndef test_{index}({fixture}):\n    {body}\n" for index in range(each))
    return {f"test_{index}.py": _IMPORTS + tests for index in range(files)}


def _classes(template: str, files: int, each: int) -> dict[str, str]:
    tests = "".join(
        f"\n    def test_{index}(self):\n        self.body()\n" for index in range(each)
    )
    source = _IMPORTS + template.format(body=_ALL_REDUCE) + tests
    return {f"test_{index}.py": source for index in range(files)}


def multi_process_test_case(tests: int) -> dict[str, str]:
    return _classes(_PROCESS_PER_TEST, 1, tests)


def multi_proc_continuous_test(files: int, each: int) -> dict[str, str]:
    return _classes(_PROCESS_PER_CLASS, files, each)


def floor(count: int) -> dict[str, str]:
    """All the all-reduces in one test: what is left if a test costs nothing."""
    loop = f"for _ in range({count}):\n        {_ALL_REDUCE}"
    return functions(1, 1, loop)


def empty(count: int, fixture: str = "world") -> dict[str, str]:
    """Notes when the first and the last test ran."""
    source = f"""
@pytest.mark.parametrize("index", range({count}))
def test_empty(index, {fixture}):
    if index in (0, {count - 1}) and os.environ.get("RANK", "0") == "0":
        with open("times", "a") as file:
            print(time.time(), file=file)
"""
    return {"test_empty.py": _IMPORTS + source}


def gpt_training(count: int) -> dict[str, str]:
    """Notes when each test starts."""
    source = f"""
from torch.distributed.device_mesh import init_device_mesh
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard

@pytest.fixture(scope="session")
def mesh(world):
    return init_device_mesh("cpu", (4,))

@pytest.mark.parametrize("index", range({count}))
def test_training(mesh, index):
    if dist.get_rank() == 0:
        with open("times", "a") as file:
            print(time.time(), file=file)
    config, device = GPTConfig.fitting(tp=4), torch.device("cpu")
    model, batch = make_model(config, device), make_batch(config, device)
    shard(model, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss_fn(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
    return {"test_gpt.py": _IMPORTS + source}


FAULTS = {
    "assert on one rank": "assert world.rank != 1; dist.barrier()",
    "segfault": "world.rank == 1 and ctypes.string_at(0); dist.barrier()",
    "os._exit(0)": "world.rank == 1 and os._exit(0); dist.barrier()",
    "skip beside a failure": "world.rank == 0 and pytest.skip(); assert world.rank != 1",
    "omitted collective": "world.rank != 1 and dist.barrier()",
    "receive cycle": "dist.recv(torch.ones(1), world.rank ^ 1)",
    "mismatched collectives": "dist.barrier() if world.rank else dist.all_reduce(torch.ones(1))",
}


def faults(bodies: list[str], prelude: str = "pass") -> dict[str, str]:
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
    return {
        "conftest.py": _IMPORTS + note + conftest,
        "test_faults.py": f"{_IMPORTS}import ctypes\n{note}{tests}",
    }


ENDLESS = {
    "test_endless.py": _IMPORTS
    + "def test_endless(world):\n    dist.barrier(); open('running', 'w').close(); time.sleep(999)"
}
