"""The switches that a module can flip as it loads, and that a new process would not inherit."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from pytest_distparallel.internals import of_modules
from pytest_distparallel.rank.baseline import read_state
from pytest_distparallel.rank.switches import Switch, all_switches


def switches_of_imports() -> Iterator[Switch]:
    # A child does inherit its directory. Looking at another device would start its driver.
    switches = all_switches(torch.device("cpu"))
    yield from (each for each in switches if each.write and each.name != "the working directory")
    yield Switch(
        "autocast",
        functools.partial(torch.is_autocast_enabled, "cpu"),
        functools.partial(torch.set_autocast_enabled, "cpu"),
    )
    yield Switch("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit)
    yield Switch("the log level", logging.root.getEffectiveLevel, logging.root.setLevel)
    yield Switch("disabled logging", lambda: logging.root.manager.disable, logging.disable)


def read(switches: Iterable[Switch]) -> dict[str, Any]:
    return {name: value for name, value in read_state(switches).items() if isinstance(name, str)}


def write(switches: Iterable[Switch], values: Mapping[str, Any]) -> None:
    with of_modules.backend_flags_unfrozen():
        for switch in switches:
            if switch.write and switch.name in values:
                # torch refuses some precision flags once the old and the new kind are mixed.
                with contextlib.suppress(Exception):
                    if read([switch])[switch.name] != values[switch.name]:
                        switch.write(values[switch.name])
