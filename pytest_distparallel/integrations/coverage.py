"""coverage.py and pytest-cov: each rank measures into a data file of its own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def _running() -> Any:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if module and hasattr(module, "Coverage") else None


def current_settings() -> str | None:
    """The settings of the measurement that is running in this process, if any."""
    running = _running()
    # Settings can be serialised from coverage 7.10.3 on.
    return running.config.serialize() if running and hasattr(running.config, "serialize") else None


def stop_inherited() -> None:
    """Saving the controller's measurement from a forked process would overwrite its data."""
    if running := _running():
        running.stop()


def start(settings: str | None) -> Callable[[], None]:
    """Start measuring, and return the function that saves. A rank may be killed at any time."""
    if settings is None:
        return lambda: None
    import coverage

    measurement = coverage.Coverage(config_file=f":data:{settings}", data_suffix=True)
    measurement.set_option(
        "run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"]
    )
    measurement.start()
    return measurement.save
