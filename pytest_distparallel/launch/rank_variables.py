"""Environment variables: torchrun's, as we set them and as it does, and pytest's own.

`Placement` in controller/new_ranks.py decides each rank's values.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import pytest

from distparallel_autoload import WATCHER


def for_rank(
    rank: int, size: int, local_rank: int, local_size: int, node: int, nodes: int
) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(nodes),
        # torchrun gives all of its processes one role.
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(size),
    }


PLACE = frozenset(for_rank(0, 1, 0, 1, 0, 1))
DEFAULT_ROLE = {"ROLE_NAME": "default"}


class Torchrun(NamedTuple):
    """This process's place among those that torchrun started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    machine: int
    address: str

    @classmethod
    def detect(cls) -> Torchrun | None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        try:
            rank, size, local_rank, local_size, machine = (int(os.environ[name]) for name in names)
            return cls(rank, size, local_rank, local_size, machine, os.environ["MASTER_ADDR"])
        except (KeyError, ValueError):
            return None


_NO_AUTOLOAD = "PYTEST_DISABLE_PLUGIN_AUTOLOAD"
_NAMES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", _NO_AUTOLOAD)
_AT_START: pytest.StashKey[dict[str, str]] = pytest.StashKey()


def remember_pytests(config: pytest.Config) -> None:
    config.stash[_AT_START] = {name: os.environ[name] for name in _NAMES if name in os.environ}


def environment_for_ranks(config: pytest.Config) -> dict[str, str]:
    """Without an outer run's watcher, since ranks track their own calls."""
    others = {name: value for name, value in os.environ.items() if name not in (*_NAMES, WATCHER)}
    return others | config.stash[_AT_START]


def shut_out_plugins() -> Callable[[], None]:
    """For a pytest that is about to start here. Returns what puts the variables back."""
    before = {name: os.environ.pop(name) for name in _NAMES if name in os.environ}
    os.environ[_NO_AUTOLOAD] = "1"

    def put_back() -> None:
        del os.environ[_NO_AUTOLOAD]
        os.environ.update(before)

    return put_back
