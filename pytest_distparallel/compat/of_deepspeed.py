"""Private names and patches of DeepSpeed's test harness, which lives in a project's own tests."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import pytest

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


@contextlib.contextmanager
def launched_by(launch: Callable[..., None], cls: type, harness: type) -> Iterator[None]:
    """Calling an instance of `cls` then calls `launch(instance, own_launch, request)`."""
    __tracebackhide__ = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cls, "__call__", functools.partialmethod(launch, harness.__call__))
        yield


@contextlib.contextmanager
def run_by_its_class(item: Any, request: pytest.FixtureRequest) -> Iterator[None]:
    """conftest.py's hook launches the test, and replaces this. Without the hook, this does."""
    __tracebackhide__ = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(item), "runtest", lambda: item.cls()(request))
        yield


def add_fixture(module: ModuleType, name: str, function: Callable[..., None]) -> None:
    vars(module)[f"_adopted_{name}"] = pytest.fixture(name=name)(function)
