"""Every private name of PyTorch's test harnesses that the adapters rely on.

tests/adopt/test_harness_names.py fails when one moves. Nothing here imports the harness: a
test that is built on it already has.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.compat.patches import Patch, Where

PATCH = Patch(
    Where.ADOPTION,
    "How PyTorch's test classes start, join and run their workers",
    "To run the body on ranks, where exceptions stay exceptions and deadlocks can be seen",
)

MODULE = "torch.testing._internal.common_distributed"
UTILITIES = "torch.testing._internal.common_utils"
PER_TEST = ("MultiProcessTestCase",)
# The second is torch 2.8's spelling.
PER_CLASS = ("MultiProcContinuousTest", "MultiProcContinousTest")

# What adoption replaces or never calls, so that a subclass's own version would be lost.
PER_TEST_MACHINERY = ("join_or_run", "_start_processes", "_join_processes", "_check_return_codes")
PER_CLASS_MACHINERY = (
    "_ensure_processes_spawned",
    "_spawn_processes",
    "_worker_loop",
    "_worker_run_main_wait",
    "_cleanup_worker",
)
# The parent's handles on its workers, which ranks do not give it.
HANDLES = ("processes", "pid_to_pipe", "task_queues", "completion_queues")
# Where a class might use them before the test has run.
STARTING = ("setUp", "_spawn_processes")


def base_of(cls: type | None, names: tuple[str, ...]) -> type | None:
    ancestors = cls.__mro__ if cls else ()
    return next((c for c in ancestors if c.__module__ == MODULE and c.__name__ in names), None)


def timeout_of(case: Any) -> float:
    return float(sys.modules[MODULE].get_timeout(case.id()))


def skip_codes() -> set[int]:
    return {skip.exit_code for skip in sys.modules[MODULE].TEST_SKIPS.values()}


@contextlib.contextmanager
def exit_codes_as_skips() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except SystemExit as request:
        for skip in sys.modules[MODULE].TEST_SKIPS.values():
            if skip.exit_code == request.code:
                pytest.skip(skip.message)
        raise


# MultiProcessTestCase


@contextlib.contextmanager
def replaced_workers(
    case: Any, start: Callable[[Any], None], join: Callable[[Any], None]
) -> Iterator[None]:
    """setUp then calls `start(process_class)`, and the test's method calls `join(method)`."""
    __tracebackhide__ = True
    with PATCH.set(case, "_start_processes", start), PATCH.set(case, "_join_processes", join):
        yield


def has_own_workers(case: Any) -> bool:
    return bool(case.processes)


def run_own_workers(case: Any, process_class: Any) -> None:
    type(case)._start_processes(case, process_class)


def join_own_workers(case: Any, method: Any) -> None:
    type(case)._join_processes(case, method)


def checks_exit_code(case: Any, method: Any) -> bool:
    return method in case.skip_return_code_checks or method in case.special_return_code_checks


def worker_arguments(case: Any) -> tuple[str, str, bool]:
    return case._current_test_name(), case.file_name, getattr(case, "fake_pg", False)


def wrap_test_method(cls: Any, name: str, call: Callable[[Callable[[], object]], object]) -> None:
    """However a worker reaches the method, it then calls `call(method)`."""
    found = inspect.getattr_static(cls, name)

    @functools.wraps(getattr(cls, name))
    def method(self: Any, *arguments: Any, **keywords: Any) -> object:
        __tracebackhide__ = True
        bound = found.__get__(self, cls) if hasattr(found, "__get__") else found
        return call(functools.partial(bound, *arguments, **keywords))

    PATCH.set(cls, name, method)


def be_worker(cls: Any, rank: int, name: str, file_name: str, fake_pg: bool) -> None:
    """Enter through the class's own `_run`, in which FSDPTest, for one, makes its group."""
    __tracebackhide__ = True
    base: Any = base_of(cls, PER_TEST)
    # Its own turns exceptions into exit codes, and its thread would hide every deadlock.
    PATCH.set(base, "run_test", _run_test)
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        _as_worker(functools.partial(cls._run, rank, name, file_name, theirs, fake_pg=fake_pg))


def _as_worker(work: Callable[[], None]) -> None:
    """Newer harnesses give their workers another setting of the compiler's."""
    __tracebackhide__ = True
    getattr(sys.modules[MODULE], "_run_with_nested_graph_breaks", lambda work: work())(work)


def _run_test(self: Any, test_name: str, parent_pipe: object) -> None:
    __tracebackhide__ = True
    import torch.distributed as dist

    seed()
    getattr(self, test_name)()
    if self.destroy_pg_upon_exit and dist.is_initialized():
        dist.destroy_process_group()


def seed() -> None:
    utilities = sys.modules[UTILITIES]
    utilities.set_rng_seed(utilities.SEED)


# MultiProcContinuousTest


@contextlib.contextmanager
def replaced_class_workers(cls: Any, start: Callable[[int], bool]) -> Iterator[None]:
    """`start(world_size)` returns False to have the harness start its own workers after all."""
    spawn = cls._spawn_processes

    def start_or_spawn(world_size: int) -> None:
        if start(world_size):
            cls.processes, cls.task_queues, cls.completion_queues = [], [], []
            # tearDownClass removes this file, and does not mind if there is none.
            cls.rdvz_file = ""
        else:
            spawn(world_size)

    with PATCH.set(cls, "_spawn_processes", staticmethod(start_or_spawn)):
        yield


def wrap_class_test(item: pytest.Function, run: Callable[[Callable[[], None]], None]) -> None:
    """The test's method then calls `run(wait_for_own_workers)`."""
    item.obj = functools.wraps(item.obj)(functools.partial(run, item.obj))


def forget_class_workers(cls: Any) -> None:
    """The flag outlives the workers, and subclasses inherit it."""
    cls._processes_spawned = False


def join_class_group(cls: Any, rank: int, size: int, file: Path) -> None:
    __tracebackhide__ = True
    cls.rank, cls.world_size = rank, size
    base: Any = base_of(cls, PER_CLASS)
    # A wait that times out before the deadline is no deadlock. A class's own timeout stands.
    with PATCH.set(base, "timeout", timedelta(days=1)):
        cls._init_pg(rank, size, str(file))


def run_class_test(cls: Any, test_id: str) -> None:
    __tracebackhide__ = True
    _as_worker(functools.partial(cls._run_test_given_id, test_id))
