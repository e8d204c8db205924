"""Finds reads of `RANK` and the like by modules that were imported before this plugin.

Nothing of ours ran then. So those that name such a variable are imported again, under watch, in a
throwaway process.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import pytest

from pytest_distparallel.host.import_watch import (
    RANK_VARIABLES,
    TRUSTED_PACKAGES,
    ImportWatch,
    Read,
)
from pytest_distparallel.host.spawn import python_command
from pytest_distparallel.internals import of_start_up
from pytest_distparallel.wire import lifetime

_MENTION = re.compile(f"""["']({"|".join(sorted(RANK_VARIABLES))})["']""".encode())
_SKIPPED = {*sys.stdlib_module_names, *TRUSTED_PACKAGES, *of_start_up.PYTESTS_PACKAGES, "__main__"}
_PATIENCE = 120


def find_early_read(config: pytest.Config, earlier_modules: Sequence[str]) -> Read | None:
    names = [name for name in earlier_modules if name.partition(".")[0] not in _SKIPPED]
    mentions = {name: found for name in names if (found := _mention_in(name))}
    if not mentions:
        return None
    registered = config.pluginmanager.get_plugins()
    loaded = {plugin.__name__ for plugin in registered if isinstance(plugin, ModuleType)}
    # A plugin may leave the reading to a function of another module.
    plugins = [name for name in names if name in loaded]
    command = python_command(__name__, sys.path, plugins, list(mentions), os.getpid())
    try:
        answer = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_PATIENCE
        )
        read = json.loads(answer)
    except (OSError, ValueError, subprocess.SubprocessError):
        # With no answer, a mention counts as a read.
        return next(iter(mentions.values()))
    return read and tuple(read)


def _mention_in(module: str) -> Read | None:
    with contextlib.suppress(AttributeError, KeyError, OSError, TypeError):
        # Not by getattr, which would load a lazy module.
        file = Path(object.__getattribute__(sys.modules[module], "__dict__")["__file__"])
        source = file.read_bytes() if file.suffix == ".py" else b""
        if found := _MENTION.search(source):
            return found[1].decode(), str(file), source.count(b"\n", 0, found.start()) + 1
    return None


class _AnyParser:
    """Takes any declaration of a group, an option or an ini key."""

    def __getattr__(self, name: str) -> _AnyParser:
        return self

    def __call__(self, *arguments: object, **keywords: object) -> _AnyParser:
        return self


def main(plugins: Sequence[str], others: Sequence[str], parent: int) -> None:
    """The throwaway process."""
    lifetime.die_with(parent)
    answer = os.dup(1)
    os.dup2(2, 1)
    manager, watch = pytest.PytestPluginManager(), ImportWatch()
    for name in plugins:
        manager.register(importlib.import_module(name))
    for name in others:
        importlib.import_module(name)
    # An option's default may come from a variable.
    arguments = {"parser": _AnyParser(), "pluginmanager": manager}
    manager.hook.pytest_addoption.call_historic(kwargs=arguments)
    os.write(answer, json.dumps(watch.first_read).encode())
    # A module may have started a thread that never ends.
    os._exit(0)
