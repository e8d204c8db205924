"""Loads the extension, and has the device registered under the type that was asked for.

torch is imported late, so that it can be said plainly if it is missing or will not do.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from distparallel_autoload import SIMULATED_TYPE
from pytest_distparallel.compat import name_check
from pytest_distparallel.sim import building
from pytest_distparallel.sim.building import Unavailable
from pytest_distparallel.sim.extension import import_from

OWN_TYPE = "sim"
POSED_TYPES = ("cuda", "xpu")

_loaded: str | None = None


def loaded_type() -> str | None:
    return _loaded


def load(device_type: str, announce: Callable[[str], None]) -> None:
    """Does nothing the second time. Uses no device, so the process can still be forked."""
    global _loaded
    if _loaded == device_type:
        return
    if _loaded:
        raise Unavailable(f"this process already simulates {_loaded}; unset {SIMULATED_TYPE}")
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        raise Unavailable(f"torch cannot be imported ({error})") from None
    building.check_torch(torch.__version__, dist.is_available() and dist.is_gloo_available())
    name_check.require(name_check.SIM, Unavailable)
    from pytest_distparallel.sim import compiling, own_type, posing

    is_own = device_type == OWN_TYPE
    own_type.check() if is_own else posing.check(device_type)
    import_from(building.built(announce))
    own_type.register() if is_own else posing.register(device_type)
    compiling.stand_in_for_inductor(device_type)
    _loaded = device_type


def load_in_child(device_type: str) -> None:
    """In a process that has only inherited the variable."""
    try:
        if device_type not in POSED_TYPES:
            raise Unavailable(f"give {' or '.join(POSED_TYPES)}")
        load(device_type, _announce)
    except Unavailable as error:
        raise Unavailable(f"{SIMULATED_TYPE}={device_type}: {error}") from None


def try_out(device_type: str) -> None:
    """All that a throwaway process does. It fails, and prints why, if children could not load."""
    try:
        check_reaches_children()
        load(device_type, _announce)
    except Unavailable as error:
        print(error)
        sys.exit(1)


def _announce(line: str) -> None:
    print(f"distparallel: {line}", file=sys.stderr)


def check_reaches_children() -> None:
    """A child without the device would fall back to the CPU, and pass."""
    from importlib import metadata

    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise Unavailable("TORCH_DEVICE_BACKEND_AUTOLOAD keeps it from child processes; unset that")
    if not metadata.entry_points(group="torch.backends", name="distparallel"):
        raise Unavailable("torch cannot find its entry point; install pytest-distparallel again")
