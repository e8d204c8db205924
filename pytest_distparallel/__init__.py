"""Run ordinary pytest tests on every rank of a distributed PyTorch world.

PYTEST_DONT_REWRITE: a spawned rank imports this package before pytest starts.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Device", "World", "WrongResult", "unsupported"]

if TYPE_CHECKING:
    from pytest_distparallel.devices import Device
    from pytest_distparallel.outcomes import WrongResult, unsupported
    from pytest_distparallel.world import World
else:
    _HOMES = {
        "Device": "devices",
        "World": "world",
        "WrongResult": "outcomes",
        "unsupported": "outcomes",
    }

    def __getattr__(name: str) -> object:
        # On first use, since every pytest run imports this package.
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
