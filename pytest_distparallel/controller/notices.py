"""Warnings that the pytest process records: the ranks', and its own."""

from __future__ import annotations

import builtins
import sys
import warnings
from typing import Any

import pytest

from pytest_distparallel.protocol.messages import Warned


def notify(config: pytest.Config, text: str, nodeid: str = "") -> None:
    """A warning that no filter makes an error."""
    record_warning(config.hook, Warned("pytest", "PytestWarning", text, "distparallel", 0), nodeid)


def record_warning(hook: Any, warned: Warned, nodeid: str) -> None:
    # Importing the category's module here could initialise a driver, so make a look-alike.
    category = getattr(sys.modules.get(warned.module, builtins), warned.category, None)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category = type(warned.category, (Warning,), {"__module__": warned.module})
    message = warnings.WarningMessage(warned.text, category, warned.file, warned.line)
    hook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": nodeid, "location": None}
    )
