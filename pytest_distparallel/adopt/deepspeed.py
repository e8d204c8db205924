"""DeepSpeed's DistributedTest and DistributedFixture, known by their attributes alone.

They live in a project's tests, whose conftest.py launches one by calling an instance of it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel.adopt.collection import (
    adopt,
    find_override,
    is_adopted,
    launcher_of,
    leave,
)
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.patches import Patch, Undo, Where
from pytest_distparallel.launch import rank_variables
from pytest_distparallel.rank import master_port
from pytest_distparallel.world import World

if TYPE_CHECKING:
    from pytest_distparallel.rank.jobs import Worker

_LAUNCH = Patch(
    Where.ADOPTION,
    "`__call__` of a DeepSpeed test or fixture class, and a pytest fixture for each "
    "`DistributedFixture`",
    "To run the body on ranks",
)


_TEST, _FIXTURE = "is_dist_test", "is_dist_fixture"
_DEFAULT_SIZE, _DEFAULT_TIMEOUT = 2, 600.0
# From this version on, pytest no longer takes a DistributedFixture class for a fixture.
_PYTEST_IGNORES_FIXTURE_CLASSES = pytest.version_tuple[:2] >= (8, 4)


def _harness_of(cls: object, flag: str) -> type | None:
    """The class that introduces the flag."""
    if not isinstance(cls, type) or getattr(cls, flag, False) is not True:
        return None
    return next((each for each in reversed(cls.__mro__) if flag in vars(each)), None)


class Adapter:
    """A pytest plugin."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, object, object]:
        if _PYTEST_IGNORES_FIXTURE_CLASSES and isinstance(collector, pytest.Module):
            # pytest imports a module that fails here again, and reports it.
            with contextlib.suppress(Exception, pytest.skip.Exception, pytest.fail.Exception):
                _declare_fixtures(collector.obj)
        return (yield)

    def pytest_itemcollected(self, item: Any) -> None:
        cls = getattr(item, "cls", None)
        if harness := _harness_of(cls, _TEST):
            if reason := find_override(item.cls, harness, (*MACHINERY, "run")):
                leave(item, reason)
                return
            sizes = _sizes(item, getattr(getattr(item, "callspec", None), "params", {}))
            adopt(item, sizes[-1] if sizes else None)
        for name in getattr(item, "fixturenames", ()):
            for definition in private_pytest.fixture_definitions(item, name)[-1:]:
                fixture: Any = getattr(definition.func, "stands_for", definition.func)
                if _harness_of(fixture, _FIXTURE):
                    adopt(item, fixture.world_size)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        cls = getattr(fixturedef.func, "stands_for", fixturedef.func)
        harness = _harness_of(cls, _FIXTURE)
        if harness is None or not is_adopted(request.node):
            return (yield)
        if reason := find_override(cls, harness, MACHINERY):
            leave(request.node, reason)
            return (yield)
        with launched_by(_launch_fixture, cls, harness):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, None, None]:
        __tracebackhide__ = True
        harness = _harness_of(getattr(item, "cls", None), _TEST)
        if harness is None or not is_adopted(item):
            return (yield)
        with (
            launched_by(_launch_test, item.cls, harness),
            run_by_its_class(item, private_pytest.request_of(item)),
        ):
            return (yield)


def _declare_fixtures(module: ModuleType) -> None:
    for name, cls in list(vars(module).items()):
        if _harness_of(cls, _FIXTURE) not in (None, cls):
            add_fixture(module, name, _fixture_for(cls))


def _fixture_for(cls: Any) -> Callable[[pytest.FixtureRequest], None]:
    def launch(request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        cls()(request)

    vars(launch)["stands_for"] = cls
    return launch


def _sizes(item: Any, arguments: Mapping[str, Any]) -> Sequence[Any]:
    default = getattr(item.cls, "world_size", _DEFAULT_SIZE)
    # As in the harness, only a mark on the function itself counts.
    marks = [
        m for m in getattr(item.function, "pytestmark", ()) if m.name == "world_size" and m.args
    ]
    sizes = marks[0].args[0] if marks else arguments.get("world_size", default)
    return sizes if isinstance(sizes, list | tuple) else [sizes]


def _arguments(function: Callable[..., object], request: pytest.FixtureRequest) -> dict[str, Any]:
    __tracebackhide__ = True
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            # One that is no fixture has a default.
            with contextlib.suppress(pytest.FixtureLookupError):
                arguments[name] = request.getfixturevalue(name)
    return arguments


def _launch_test(instance: Any, own_launch: Any, request: pytest.FixtureRequest) -> None:
    __tracebackhide__ = True
    name = request.node.originalname
    arguments = _arguments(getattr(instance, name), request)
    if not _launch(instance, name, arguments, _sizes(request.node, arguments), request.node):
        own_launch(instance, request)


def _launch_fixture(instance: Any, own_launch: Any, request: pytest.FixtureRequest) -> None:
    __tracebackhide__ = True
    arguments = _arguments(instance.run, request)
    if not _launch(instance, "run", arguments, [instance.world_size], request.node):
        own_launch(instance, request)


def _launch(
    instance: Any, method: str, arguments: Mapping[str, Any], sizes: Sequence[int], item: Any
) -> bool:
    """Run a method at each world size in turn. False if it is left to its own harness."""
    __tracebackhide__ = True
    from pytest_distparallel.adopt.launcher import Launch

    if not sizes:
        pytest.skip("the test's body did not run: it lists no world size")
    launcher = launcher_of(item)
    timeout = float(getattr(instance, "exec_timeout", _DEFAULT_TIMEOUT))
    kept_for = ""
    if getattr(instance, "reuse_dist_env", False):
        kept_for = f"reuse_dist_env {_set_up_of(instance)}"
    launches = [Launch(size, timeout, kept_for, seeds_by_rank=True) for size in sizes]
    if reason := next(filter(None, map(launcher.obstacle, launches)), None):
        leave(item, reason)
        return False
    work = functools.partial(_run_on_rank, instance, method, arguments)
    for launch in launches:
        _skip_for_lack_of_devices(instance, launch.size)
        launcher.run(item, launch, work)
    return True


def _set_up_of(instance: Any) -> tuple[str | None, bool, bool]:
    return (
        getattr(instance, "backend", None),
        getattr(instance, "init_distributed", True),
        getattr(instance, "set_dist_env", True),
    )


def _imported_by_harness(instance: Any, name: str) -> Any:
    """What the harness's module calls `name`. Copies of it that need no DeepSpeed have none."""
    cls = type(instance)
    harness = _harness_of(cls, _TEST) or _harness_of(cls, _FIXTURE) or cls
    return getattr(sys.modules[harness.__module__], name, None)


def _skip_for_lack_of_devices(instance: Any, size: int) -> None:
    __tracebackhide__ = True
    import torch
    import torch.distributed as dist

    needs_device = getattr(instance, "requires_cuda_env", False)
    if get_accelerator := _imported_by_harness(instance, "get_accelerator"):
        accelerator = get_accelerator()
        usable = accelerator.is_available()
        if usable and (devices := accelerator.device_count()) < size:
            pytest.skip(f"needs {size} devices, and DeepSpeed finds {devices}")
    else:
        backend, _, _ = _set_up_of(instance)
        on_cpu = "cpu" in dist.Backend.backend_capability.get(str(backend), ["cpu"])
        usable = on_cpu or torch.accelerator.is_available()
    if needs_device and not usable:
        pytest.skip("needs an accelerator (requires_cuda_env)")


def _run_on_rank(instance: Any, method: str, arguments: Mapping[str, Any], worker: Worker) -> None:
    __tracebackhide__ = True
    import torch.distributed as dist

    if not dist.is_initialized():
        _set_up_rank(instance, worker.world)
    getattr(instance, method)(**arguments)


def _set_up_rank(instance: Any, world: World) -> None:
    __tracebackhide__ = True
    import torch.distributed as dist

    backend, init_distributed, set_dist_env = _set_up_of(instance)
    variables = rank_variables.for_rank(world.rank, world.size, world.rank, world.size, 0, 1)
    variables |= master_port.own_variables()
    os.environ.update(variables, LOCAL_SIZE=str(world.size))
    if init_distributed:
        if deepspeed := _imported_by_harness(instance, "deepspeed"):
            deepspeed.init_distributed(dist_backend=backend)
        else:
            dist.init_process_group(backend or world.backend)
        dist.barrier()
    if not set_dist_env:
        for name in (*variables, "LOCAL_SIZE"):
            os.environ.pop(name, None)


# What adoption replaces or never calls, so that a subclass's own version would be lost.
MACHINERY = (
    "__call__",
    "_launch_with_file_store",
    "_launch_procs",
    "_launch_daemonic_procs",
    "_launch_non_daemonic_procs",
    "_dist_init",
    "_dist_run",
    "_dist_destroy",
)


def launched_by(launch: Callable[..., None], cls: type, harness: type) -> Undo:
    """Calling an instance of `cls` then calls `launch(instance, own_launch, request)`."""
    return _LAUNCH.set(cls, "__call__", functools.partialmethod(launch, harness.__call__))


def run_by_its_class(item: Any, request: pytest.FixtureRequest) -> Undo:
    """conftest.py's hook launches the test, and replaces this. Without the hook, this does."""
    return _LAUNCH.set_item(vars(item), "runtest", lambda: item.cls()(request))


def add_fixture(module: ModuleType, name: str, function: Callable[..., None]) -> None:
    _LAUNCH.set(module, f"_adopted_{name}", pytest.fixture(name=name)(function))
