"""Changes to the pytest process's environment variables that are undone later."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

import pytest


def set_for_run(config: pytest.Config, variables: Mapping[str, str]) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in variables.items():
        patch.setenv(name, value)


def replaced_by(variables: Mapping[str, str]) -> contextlib.AbstractContextManager[object]:
    # Only here, as it brings in asyncio.
    from unittest import mock

    return mock.patch.dict(os.environ, variables, clear=True)
