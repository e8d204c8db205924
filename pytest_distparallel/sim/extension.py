"""The compiled extension, as a module of this process."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

from pytest_distparallel.sim.building import MODULE, Unavailable


def extension() -> Any:
    return sys.modules[MODULE]


def is_imported() -> bool:
    return MODULE in sys.modules


def import_from(file: Path) -> None:
    try:
        import_extension(MODULE, file)
    except ImportError as error:
        raise Unavailable(f"{error}; delete {file} to build it again") from None


def outside_device() -> str | None:
    """The device that has taken torch's one place for a device from outside, if any."""
    import torch

    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def import_extension(name: str, file: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
