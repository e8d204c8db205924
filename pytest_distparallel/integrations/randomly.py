"""pytest-randomly, which would give every rank one seed before each test."""

from __future__ import annotations

import pytest

# Its seeds for a test's three phases are consecutive.
_STRIDE = 1_000_003


def generators(config: pytest.Config) -> tuple[str, ...]:
    """Those that it has seeded after collection, whatever the suite's modules did."""
    return ("random", "numpy") if "randomly_seed" in config.option else ()


def differ_by_rank(config: pytest.Config, rank: int) -> None:
    if isinstance(config.getoption("randomly_seed", None), int):
        config.option.randomly_seed += _STRIDE * rank


def leave_seeds_alone(config: pytest.Config) -> None:
    if "randomly_reset_seed" in config.option:
        config.option.randomly_reset_seed = False
