"""pytest-randomly."""

from __future__ import annotations

import pytest


def leave_seeds_alone(config: pytest.Config) -> None:
    """It would give every rank one seed before each test, and so undo a variation."""
    if "randomly_reset_seed" in config.option:
        config.option.randomly_reset_seed = False
