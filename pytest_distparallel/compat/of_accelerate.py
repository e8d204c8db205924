"""The state that all of accelerate's objects in a process share."""

from __future__ import annotations

from typing import Any

from pytest_distparallel.compat.originals import sys

_SINGLETONS = ("PartialState", "AcceleratorState", "GradientState")


def _shared() -> dict[str, dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    return {name: getattr(module, name)._shared_state for name in _SINGLETONS} if module else {}


def state() -> dict[str, dict[str, Any]]:
    """Empty until an Accelerator is made, whether or not accelerate has been imported."""
    return {name: dict(shared) for name, shared in _shared().items() if shared}


def set_state(wanted: dict[str, dict[str, Any]]) -> None:
    for name, shared in _shared().items():
        shared.clear()
        shared.update(wanted.get(name, {}))
