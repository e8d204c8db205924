"""PyTorch's MultiProcessTestCase and MultiProcContinuousTest, and the classes built on them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import os
import threading
import unittest
from collections.abc import Callable, Container, Generator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel.adopt import pytorch_harness as harness
from pytest_distparallel.adopt.collection import (
    adopt,
    find_override,
    is_adopted,
    launcher_of,
    leave,
)
from pytest_distparallel.compat import interception
from pytest_distparallel.compat.patches import Undo

if TYPE_CHECKING:
    from pytest_distparallel.adopt.launcher import Launch
    from pytest_distparallel.rank.jobs import Worker


# The harness passes such a test.
_NEVER_RAN = "the test's body did not run: setUp started no processes"


def _consider(item: Any, names: tuple[str, ...], machinery: tuple[str, ...]) -> None:
    if base := harness.base_of(getattr(item, "cls", None), names):
        if reason := find_override(item.cls, base, machinery) or _use_of_handles(item.cls, base):
            leave(item, reason)
            return
        size = None
        # The property may depend on what setUp has yet to do.
        with contextlib.suppress(Exception):
            size = item.instance.world_size
        adopt(item, size)


@functools.cache
def _use_of_handles(cls: type, base: type) -> str | None:
    for owner in cls.__mro__:
        for method in harness.STARTING:
            if owner not in base.__mro__ and method in vars(owner):
                code = getattr(inspect.unwrap(vars(owner)[method]), "__code__", None)
                if used := [name for name in harness.HANDLES if code and name in code.co_names]:
                    return f"{owner.__name__}.{method} uses self.{used[0]}"
    return None


def _is_ours(item: Any, names: tuple[str, ...]) -> bool:
    return is_adopted(item) and harness.base_of(getattr(item, "cls", None), names) is not None


def _run_with_class(item: Any, launch: Launch, work: Any, argument: object) -> None:
    """The class goes by name, as the harness sends it, so that the worker imports its module."""
    __tracebackhide__ = True
    launcher_of(item).run(item, launch, functools.partial(work, item.cls, argument), RuntimeError)


class PerTest:
    """A pytest plugin for MultiProcessTestCase: new ranks for each test."""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        _consider(item, harness.PER_TEST, harness.PER_TEST_MACHINERY)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not _is_ours(item, harness.PER_TEST):
            return (yield)
        workers = _Workers(item)
        with harness.replaced_workers(item.instance, workers.start, workers.join):
            return (yield)


class _Workers:
    """Starting only takes note: whether exit codes matter is not known until setUp has ended."""

    def __init__(self, item: pytest.Function) -> None:
        self._item, self._case = item, item.instance
        self._launch: Launch | None = None

    def start(self, process_class: Any) -> None:
        from pytest_distparallel.adopt.launcher import Launch

        case = self._case
        self._launch = Launch(int(case.world_size), harness.timeout_of(case))
        self._process_class, self._arguments = process_class, harness.worker_arguments(case)

    def join(self, method: Any) -> None:
        __tracebackhide__ = True
        item, case, launch = self._item, self._case, self._launch
        if harness.has_own_workers(case):
            leave(item, "it starts its processes in a way of its own")
            harness.join_own_workers(case, method)
        elif launch is None or launch.size < 1:
            raise unittest.SkipTest(_NEVER_RAN)
        elif reason := self._obstacle(launch, method):
            leave(item, reason)
            with _with_variables(launch.variables):
                harness.run_own_workers(case, self._process_class)
            harness.join_own_workers(case, method)
        else:
            _run_with_class(item, launch, _run_as_worker, self._arguments)

    def _obstacle(self, launch: Launch, method: Any) -> str | None:
        if harness.checks_exit_code(self._case, method):
            return "its processes are meant to exit abnormally"
        if self._process_class is not multiprocessing.get_context("spawn").Process:
            return "its processes are forked, and so inherit what setUp did"
        return launcher_of(self._item).obstacle(launch)


def _with_variables(variables: Mapping[str, str]) -> Undo:
    """Workers that start late get the environment that `setUp` had."""
    before = dict(os.environ)

    def give(wanted: Mapping[str, str]) -> None:
        os.environ.clear()
        os.environ.update(wanted)

    give(variables)
    return harness.PATCH.undone_by(lambda: give(before))


def _run_as_worker(cls: type, arguments: tuple[str, str, bool], worker: Worker) -> None:
    __tracebackhide__ = True
    multiprocessing.set_start_method("spawn", force=True)
    exits = WorkerExits(harness.skip_codes(), worker.shutdown.make_sudden)
    harness.wrap_test_method(cls, arguments[0], exits.run_test)
    with harness.exit_codes_as_skips(), exits:
        harness.be_worker(cls, worker.world.rank, *arguments)


class PerClass:
    """A pytest plugin for MultiProcContinuousTest: one set of ranks, and one group, per class."""

    def __init__(self) -> None:
        # For each class that is under way: its ranks, or why it has workers of its own.
        self._started: dict[type, Launch | str] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        _consider(item, harness.PER_CLASS, harness.PER_CLASS_MACHINERY)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, object, object]:
        # torch 2.8 starts the workers in setUpClass, later versions in the first setUp.
        if not _is_ours(item, harness.PER_CLASS):
            return (yield)
        if item.cls not in self._started:
            harness.forget_class_workers(item.cls)
        with harness.replaced_class_workers(item.cls, functools.partial(self._start, item)):
            return (yield)

    def _start(self, item: Any, size: int) -> bool:
        from pytest_distparallel.adopt.launcher import Launch

        launcher, cls = launcher_of(item), item.cls
        launch = Launch(int(size), harness.timeout_of(item.instance), item.parent.nodeid)
        obstacle = launcher.obstacle(launch)
        self._started[cls] = obstacle or launch
        item.parent.addfinalizer(lambda: self._started.pop(cls, None))
        item.parent.addfinalizer(lambda: launcher.release(launch.kept_for))
        return obstacle is None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if _is_ours(item, harness.PER_CLASS):
            harness.wrap_class_test(item, functools.partial(self._run, item))
        return (yield)

    def _run(self, item: Any, wait_for_own_workers: Any) -> None:
        __tracebackhide__ = True
        launch = self._started.get(item.cls)
        if isinstance(launch, str):
            leave(item, launch)
            wait_for_own_workers()
        elif launch is None or launch.size < 1:
            raise unittest.SkipTest(_NEVER_RAN)
        else:
            launch = replace(launch, timeout=harness.timeout_of(item.instance))
            _run_with_class(item, launch, _run_in_class_group, item.instance.id())


# In a rank: the classes whose group it has made.
_joined: set[type] = set()


def _run_in_class_group(cls: type, test_id: str, worker: Worker) -> None:
    __tracebackhide__ = True
    world = worker.world
    with harness.exit_codes_as_skips():
        if cls not in _joined:
            multiprocessing.set_start_method("spawn", force=True)
            harness.seed()
            harness.join_class_group(cls, world.rank, world.size, worker.folder / "rendezvous")
            _joined.add(cls)
        harness.run_class_test(cls, test_id)


class WorkerExits:
    """A context around the worker's entry point, which calls its test through `run_test`."""

    def __init__(self, skip_codes: Container[int], skip_clean_up: Callable[[], None]) -> None:
        self._skip_codes, self._skip_clean_up = skip_codes, skip_clean_up
        self._worker = os.getpid(), threading.get_ident()
        self._has_returned = False
        self._error: BaseException | None = None
        self._sudden_exit: SystemExit | None = None
        self._patches = contextlib.ExitStack()

    def run_test(self, test: Callable[[], object]) -> object:
        __tracebackhide__ = True
        self._has_returned, self._error = False, None
        try:
            result = test()
        except BaseException as error:
            self._error = error
            raise
        self._has_returned = True
        return result

    def __enter__(self) -> None:
        self._patches.enter_context(interception.before_sudden_exit(self._unwind_instead))

    def _unwind_instead(self, status: int) -> None:
        """`os._exit` would leave the rank no time to report. A crash is left to be one."""
        __tracebackhide__ = True
        if (os.getpid(), threading.get_ident()) != self._worker:
            return
        has_ended = self._has_returned or self._error is not None
        if self._sudden_exit or status in self._skip_codes or (status == 0 and has_ended):
            self._sudden_exit = self._sudden_exit or SystemExit(status)
            raise self._sudden_exit

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        __tracebackhide__ = True
        self._patches.close()
        if os.getpid() != self._worker[0]:
            return False
        if self._sudden_exit:
            self._skip_clean_up()
            # The worker would not have lived to see what happened after it.
            error = self._sudden_exit
        if isinstance(error, SystemExit) and error.code in (None, 0):
            if self._has_returned:
                return True
            # As after `finally: sys.exit(0)`.
            error = self._error or error
        if error is not None:
            raise error
        return False
