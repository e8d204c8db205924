"""What a new rank is told, so that it arrives at the controller's tests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_distparallel.wire.codec import Message


@dataclass(frozen=True)
class SpawnRecipe(Message):
    """How a fresh interpreter arrives at the tests that the controller collected."""

    arguments: Sequence[str]
    directory: str
    import_path: Sequence[str]
    files: Sequence[str]
    options: Mapping[str, Any]
    hash_seed: str
    # What an xdist worker knows of itself, for the `worker_id` fixture.
    worker: Mapping[str, Any] | None


@dataclass(frozen=True)
class RankSpec(Message):
    rank: int
    size: int
    local_rank: int
    variables: Mapping[str, str]
    default_variables: Mapping[str, str]
    device_type: str
    device_index: int | None
    backend: str
    capabilities: Sequence[str]
    asynchronous: bool
    runs_in_order: bool
    backends_with_tags: Sequence[str]
    bind_group_to_device: bool
    init_process_group: bool
    # False for --dist-all, whose suites look after their own state.
    reset_between_tests: bool
    imports: Sequence[str]
    basetemp: str
    coverage: str | None
    seed: int
