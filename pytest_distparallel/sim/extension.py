"""The compiled extension, as a module of this process."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

from pytest_distparallel.sim.building import MODULE, Unavailable

DEVICE_NAME = "simulated accelerator"


def extension() -> Any:
    return sys.modules[MODULE]


def import_from(file: Path) -> None:
    spec = importlib.util.spec_from_file_location(MODULE, file)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Unavailable(f"{error}; delete {file} to build it again") from None
    sys.modules[MODULE] = module
