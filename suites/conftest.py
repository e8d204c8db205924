"""What the bundled suites need wherever they run from: their order and their known failures."""

from __future__ import annotations

import os
from pathlib import Path
from types import ModuleType

import pytest

from pytest_distparallel.devices import FORK_SAFE_VARIABLES

_HERE = Path(__file__).parent

# Parts of torch ask for a GPU as they are imported, which without this rules out forking.
for _name, _value in FORK_SAFE_VARIABLES.items():
    os.environ.setdefault(_name, _value)


@pytest.fixture(scope="package", autouse=True)
def same_seed() -> None:
    """Each rank builds the same models and batches for itself."""
    from pytest_distparallel.rank import seeds

    seeds.seed(0)


@pytest.fixture
def expecttest() -> ModuleType:
    reason = "needs the expecttest extra: pip install 'pytest-distparallel[expecttest]'"
    return pytest.importorskip("expecttest", reason=reason)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Collectives first, simplest first, so that a backend's fault is not taken for a model's."""
    collectives = _HERE / "collectives"
    items.sort(
        key=lambda item: (
            item.path.parent != collectives,
            item.path != collectives / "test_basics.py",
        )
    )


def pytest_distparallel_known_failures() -> list[Path]:
    return [_HERE / "known_failures.toml"]
