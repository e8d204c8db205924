"""The compiled extension, as a module of this process."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from pytest_distparallel.compat import of_torch_porting
from pytest_distparallel.sim.building import MODULE, Unavailable


def extension() -> Any:
    return sys.modules[MODULE]


def is_imported() -> bool:
    return MODULE in sys.modules


def import_from(file: Path) -> None:
    try:
        of_torch_porting.import_extension(MODULE, file)
    except ImportError as error:
        raise Unavailable(f"{error}; delete {file} to build it again") from None
