"""Hooks for porters. Implement them in a root conftest.py or in a plugin."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_distparallel.devices import Device
    from pytest_distparallel.outcomes import Environment
    from pytest_distparallel.world import World


@pytest.hookspec(firstresult=True)
def pytest_distparallel_load_device(name: str, config: pytest.Config) -> Device | None:
    """Register the device that `--dist-device` names with torch, before any conftest.py loads.

    This runs in the pytest process and on each spawned rank. Only a plugin is there in time.
    Return the device, so that a simulated one is reported even if only ordinary tests use it.
    """


@pytest.hookspec(firstresult=True)
def pytest_distparallel_device(name: str, config: pytest.Config) -> Device | None:
    """Describe the device that `--dist-device` names, or return None to leave it to detection.

    `name` is "auto" when none was named. This runs in the pytest process, which ranks are
    forked from, so it should not initialise a driver.
    """


@pytest.hookspec
def pytest_distparallel_rank_environment(
    rank: int, size: int, local_rank: int, device: Device
) -> Mapping[str, str] | None:
    """Return environment variables for a rank. This runs in the pytest process."""


@pytest.hookspec
def pytest_distparallel_rank_setup(world: World) -> None:
    """Prepare a new rank: its device is bound, and its default group is not yet made."""


@pytest.hookspec(firstresult=True)
def pytest_distparallel_blocked_threads(world: World) -> Iterable[int] | None:
    """Return the `threading.get_ident()` of each thread that now waits for the device.

    Asked on a rank with an asynchronous device, from a thread of its own, and must not block.
    """


@pytest.hookspec
def pytest_distparallel_known_failures(config: pytest.Config) -> Iterable[Path] | None:
    """Return known-failures files to use besides those of `--dist-known-failures`."""


@pytest.hookspec
def pytest_distparallel_planned(
    config: pytest.Config, environment: Environment, world_sizes: Mapping[pytest.Item, int]
) -> None:
    """The device is chosen and no test has run. Skip and xfail marks added here are honoured.

    Called only when distributed tests are selected; under pytest-xdist, in each worker.
    """
