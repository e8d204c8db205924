"""Marks for tests of what the oldest supported pytest or torch does not have."""

from importlib import metadata

import pytest
from packaging.version import Version

from pytest_distparallel.sim.building import OLDEST_TORCH

TORCH_RELEASE = ".".join(metadata.version("torch").split(".")[:2])
# By default, that is: tests/sim/test_sim_releases.py also tries the other backend.
IS_NCCL_REWRITTEN = Version(TORCH_RELEASE) >= Version("2.15")
HAS_SUBTESTS = pytest.version_tuple >= (9,)

needs_subtests = pytest.mark.skipif(not HAS_SUBTESTS, reason="subtests came with pytest 9")
needs_visible_reduction = pytest.mark.skipif(
    Version(TORCH_RELEASE) < Version("2.10"),
    reason="before 2.10, torch's dispatcher does not show Python which reduction a call asks for",
)
needs_sim = pytest.mark.skipif(
    Version(TORCH_RELEASE).release < OLDEST_TORCH,
    reason=f"torch {TORCH_RELEASE} is too old for sim",
)
