"""Runs other harnesses' test classes on our ranks."""

from __future__ import annotations

import pytest


def register(config: pytest.Config) -> None:
    raise pytest.UsageError("--dist-adopt is not available yet")
