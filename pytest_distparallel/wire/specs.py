"""What a new rank is told, so that it arrives at the controller's tests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_distparallel.wire import variations
from pytest_distparallel.wire.codec import Message

# One case of a test function: a checksum for each argument.
Case = Mapping[str, int]
# All of a function's cases in order, selected or not, each with its id.
Family = Sequence[tuple[str, Case]]


@dataclass(frozen=True)
class PluginAddress(Message):
    """A module, a class in it, or a new object of that class."""

    module: str
    # The module's file, if it is the script that started pytest.
    script: str | None
    name: str | None
    is_instance: bool


@dataclass(frozen=True)
class SpawnRecipe(Message):
    """How a fresh interpreter arrives at the tests that the controller collected."""

    arguments: Sequence[str]
    plugins: Sequence[str | PluginAddress]
    argv: Sequence[str]
    environment: Mapping[str, str]
    warning_filters: Sequence[Sequence[Any]]
    directory: str
    import_path: Sequence[str]
    files: Sequence[str]
    options: Mapping[str, Any]
    # What an xdist worker knows of itself, for the `worker_id` fixture.
    worker: Mapping[str, Any] | None
    # Why a fresh interpreter would not run the tests as this one does.
    refusal: str | None
    # The start method, and whether the user has named it.
    method: str
    insists: bool
    on_cpu: bool
    parameters: Mapping[str, Family] = field(default_factory=dict)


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
    # It stands in for another harness's worker, and so has no launcher's variables.
    is_worker: bool = False
    checks: str = "default"
    # The seed of its variation, under --dist-vary.
    variation: int | None = None
    # Whether the rules follow torch's newer NCCL backend.
    follows_rewrite: bool = False
    is_traced: bool = False
    may_die: Sequence[int] = ()
    # Those of pytest's logs that the controller shows or writes.
    logs: Sequence[str] = ()
    bookkeepers: Sequence[str] = ()
    # If this is not the store's port, which the host fills in with its address.
    master_port: int | None = None
    address: str = ""
    store_port: int = 0

    @property
    def hash_seed(self) -> int | None:
        """Its own, if it does not share that of the other ranks."""
        return None if self.variation is None else variations.hash_seed(self.variation, self.rank)

    @property
    def is_like_torchruns(self) -> bool:
        """Whether it runs a suite that was written for `torchrun -m pytest`."""
        return not (self.reset_between_tests or self.is_worker)
