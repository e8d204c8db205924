"""The handlers behind pytest's --log-cli-level and --log-file."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import pytest
from _pytest.logging import catching_logs

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_pytest import REPORTING

_FORMATTER = Patch(
    Where.PYTEST,
    "A log handler's formatter, for one record from a rank",
    "The rank has formatted it",
)

TERMINAL, FILE = "cli", "file"
_PHASES = ("setup", "call", "teardown")


def _plugin(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("logging-plugin")


def _handler(config: pytest.Config, log: str) -> Any:
    return getattr(_plugin(config), f"log_{log}_handler")


def logs_in_use(config: pytest.Config) -> list[str]:
    if _plugin(config) is None:
        return []
    is_shown = not isinstance(_handler(config, TERMINAL), logging.NullHandler)
    return [TERMINAL] * is_shown + [FILE] * (_handler(config, FILE).baseFilename != os.devnull)


def divert_log(
    config: pytest.Config, log: str, take: Callable[[str], bool]
) -> contextlib.AbstractContextManager[object]:
    """Offer each formatted record to `take`. It hears records while the result is entered."""
    handler = _handler(config, log)
    emit = handler.emit

    def divert(record: logging.LogRecord) -> None:
        # The handler that captures for the report raises if a record cannot be formatted.
        with contextlib.suppress(Exception):
            if not take(handler.format(record)):
                emit(record)

    REPORTING.set(handler, "emit", divert)
    return catching_logs(handler, level=getattr(_plugin(config), f"log_{log}_level"))


def write_log(config: pytest.Config, log: str, phase: str, text: str) -> None:
    """Add text that is already formatted."""
    handler = _handler(config, log)
    # Ranks are in different phases at one time, and each heading is to appear once.
    if (
        log == TERMINAL
        and phase in _PHASES
        and handler._when not in _PHASES[_PHASES.index(phase) :]
    ):
        handler.set_when(phase)
    with handler.lock, _FORMATTER.set(handler, "formatter", None):
        handler.emit(logging.makeLogRecord({"msg": text}))
