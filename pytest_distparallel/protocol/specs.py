"""What a new rank is told, so that it arrives at the controller's tests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_distparallel.protocol.codec import Message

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
class Hazards(Message):
    """Why a fork of a process that has collected would be a wrong rank, each in words."""

    # No fork of such a collection can work.
    unworkable: str | None = None
    # It has something that a fork would lose or share.
    owned: str | None = None
    # This process cannot be forked, though one that collected as a rank could.
    needs_new_process: str | None = None
    # Each rank would have collected something else.
    by_rank: str | None = None

    def of_any_fork(self, insists: bool = False) -> str | None:
        return self.unworkable or (None if insists else self.owned)


@dataclass(frozen=True)
class WorkerRecipe(Message):
    """How a fresh interpreter loads the suite's libraries, and none of the suite."""

    # Its `main` does that.
    module: str
    arguments: Sequence[str]
    plugins: Sequence[PluginAddress]
    options: Mapping[str, Any]
    libraries: Sequence[str]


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
    # Those with distributed tests, and those with any.
    files: list[str]
    all_files: list[str]
    options: Mapping[str, Any]
    # What an xdist worker knows of itself, for the `worker_id` fixture.
    worker: Mapping[str, Any] | None
    # Why a fresh interpreter would not run the tests as this one does.
    refusal: str | None
    # Whether the user has named the start method.
    insists: bool
    on_cpu: bool
    workers: WorkerRecipe | None
    parameters: Mapping[str, Family] = field(default_factory=dict)


@dataclass(frozen=True)
class Tracking:
    """What the tracking of calls needs to know, on a rank or in a watched process."""

    checks: str
    asynchronous: bool
    runs_in_order: bool
    backends_with_tags: Sequence[str]
    follows_rewrite: bool
    # Whether only the ranks write to their stores. Another launcher's share them with it.
    has_own_stores: bool
    idle_threads: Sequence[str]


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
    method: str
    # None for that of the host's own template, or else of PYTHONHASHSEED.
    hash_seed: int | None
    node: int = 0
    # It only leaves a template behind, and tells what that has collected.
    is_trial: bool = False
    # It stands in for another harness's worker, and so has no launcher's variables.
    is_worker: bool = False
    checks: str = "default"
    # The seed of its variation, under --dist-vary.
    variation: int | None = None
    # Whether the rules follow torch's newer NCCL backend.
    follows_rewrite: bool = False
    may_die: Sequence[int] = ()
    # Those of pytest's logs that the controller shows or writes.
    logs: Sequence[str] = ()
    # The fields of the run's `Options`.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Where the processes that it starts are to report, if anywhere.
    watcher: str | None = None
    # If this is not the store's port, which the host fills in with its address.
    master_port: int | None = None
    address: str = ""
    store_port: int = 0

    @property
    def has_place(self) -> bool:
        """Whether it is told its place in a world, as torchrun's processes are."""
        return not (self.is_worker or self.is_trial)

    @property
    def tracking(self) -> Tracking:
        return Tracking(
            self.checks,
            self.asynchronous,
            self.runs_in_order,
            self.backends_with_tags,
            self.follows_rewrite,
            not self.is_worker,
            self.options["idle_threads"],
        )
