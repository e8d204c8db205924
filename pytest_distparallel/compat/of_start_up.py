"""The patches and private names that starting ranks needs. Every pytest run imports this."""

from __future__ import annotations

import dataclasses
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

import pytest

PYTESTS_PACKAGES = ("_pytest", "pytest", "pluggy")


def watch_tcp_stores(observer: Callable[[object], None]) -> None:
    """Call `observer(port)` before each `TCPStore` is made."""
    from torch.distributed import TCPStore

    construct = TCPStore.__init__

    @functools.wraps(construct)
    def observed(store: Any, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        observer(arguments[1] if len(arguments) > 1 else keywords.get("port"))
        construct(store, *arguments, **keywords)

    TCPStore.__init__ = observed  # type: ignore[method-assign, assignment]


def interpreter_flags() -> list[str]:
    """The options that start an interpreter like this one."""
    from subprocess import _args_from_interpreter_flags  # type: ignore[attr-defined]

    # That function leaves out -u, and most of -X.
    flags: list[str] = _args_from_interpreter_flags()
    flags += ["-u"] * getattr(sys.__stdout__, "write_through", False)
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    return flags


def set_arguments(argv: Sequence[str]) -> None:
    sys.argv[:] = argv


def import_script(name: str, script: str) -> ModuleType:
    """Under another name than `__main__`, so that its guarded part does not run."""
    loader = importlib.machinery.SourceFileLoader(name, script)
    spec = importlib.util.spec_from_file_location(name, script, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def main_script_line() -> int | None:
    """The line that the top level of `__main__` is running, if it is on this thread's stack."""
    script = vars(sys.modules["__main__"])
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (
        frame.f_globals is script and frame.f_code.co_name == "<module>"
    ):
        frame = frame.f_back
    return frame.f_lineno if frame else None


def is_measuring_coverage(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("_cov")


def is_runners_own(plugin: object) -> bool:
    """Whether pytester or PyCharm passed this plugin, to follow the session."""
    module = inspect.getmodule(plugin if isinstance(plugin, type) else type(plugin))
    file = os.path.basename(getattr(module, "__file__", None) or "")
    return getattr(module, "__name__", "") == "_pytest.pytester" or file == "_jb_pytest_runner.py"


def has_fixtures(plugin: object) -> bool:
    members = (inspect.getattr_static(plugin, name, None) for name in dir(plugin))
    # Before pytest 8.4, and since.
    marks = ("_pytestfixturefunction", "_fixture_function_marker")
    return any(
        inspect.getattr_static(getattr(member, "__func__", member), mark, None) is not None
        for member in members
        for mark in marks
    )


def cases_of(metafunc: pytest.Metafunc) -> Sequence[Any]:
    """What becomes each test's `callspec`."""
    return metafunc._calls


def exchange_ids(metafunc: pytest.Metafunc, sources: Sequence[int]) -> None:
    """Leave each id in its place, and give it the parameters and marks of the case at `sources`."""
    cases = metafunc._calls
    metafunc._calls = [
        dataclasses.replace(cases[source], _idlist=case._idlist)
        for case, source in zip(cases, sources, strict=True)
    ]
