"""A host's templates, and the start of each rank from the right one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from pytest_distparallel.launch import rank_variables
from pytest_distparallel.launch.forkserver import ForkServer
from pytest_distparallel.launch.keeper import ANY_CHANGE
from pytest_distparallel.launch.processes import fork, spawn_rank
from pytest_distparallel.protocol import lifetime, proc
from pytest_distparallel.protocol.specs import RankSpec, SpawnRecipe
from pytest_distparallel.rank.link import Descriptors

if TYPE_CHECKING:
    from pytest_distparallel.launch.early import EarlyInterpreters
    from pytest_distparallel.launch.template import Template


class Starter:
    def __init__(
        self,
        recipe: SpawnRecipe,
        template: Template | None = None,
        early: EarlyInterpreters | None = None,
    ) -> None:
        """`template` is the host's own collection, if it is fit to fork."""
        self.recipe, self._template, self._early = recipe, template, early
        if early:
            early.take_over()
        self._servers: dict[Hashable, ForkServer] = {}
        # The kinds of server whose first rank is still loading, by its process id.
        self._loading: dict[int, Hashable] = {}
        self._unforkable: set[Hashable] = set()
        self._imported_late: dict[str, None] = {}

    @property
    def servers(self) -> set[int]:
        """Their process ids, and those of the interpreters that wait to become one."""
        waiting = self._early.pids if self._early else set()
        return {server.pid for server in self._servers.values()} - {0} | waiting

    @property
    def news(self) -> int | None:
        """A descriptor that is readable when `reap` has more than SIGCHLD tells of."""
        return self._early.keeper.socket.fileno() if self._early else None

    def reap(self) -> tuple[int, int]:
        """As `os.waitpid`, for any of `children`."""
        if self._early is None:
            return os.waitpid(-1, ANY_CHANGE)
        with contextlib.suppress(ChildProcessError):
            if (change := os.waitpid(-1, ANY_CHANGE))[0]:
                return change
        return self._early.reap()

    def children(self) -> list[int]:
        """The host's, and those that a keeper has for it."""
        return proc.children() + (proc.children(self._early.keeper.pid) if self._early else [])

    def note_import(self, module: str) -> None:
        # On an accelerator a late import may initialise the driver, and spoil later forks.
        if self.recipe.on_cpu:
            self._imported_late[module] = None
            if self._template and not self._servers:
                self._template.preload(module)

    def expect(self, specs: Sequence[RankSpec]) -> None:
        """Servers repeat late imports only when they are needed, and then side by side."""
        for spec in specs:
            source = self._template if self._is_own(spec) else self._servers.get(_kind(spec))
            for module in self._imported_late:
                if source:
                    source.preload(module)

    def must_wait(self, spec: RankSpec) -> bool:
        """Whether another rank is loading what this one can then be forked from."""
        return not self._is_own(spec) and _kind(spec) in self._loading.values()

    def has_loaded(self, pid: int, is_forkable: bool = True) -> None:
        """Or has died."""
        if (kind := self._loading.pop(pid, None)) and not is_forkable:
            self._unforkable.add(kind)

    def start(self, spec: RankSpec, theirs: Descriptors, disown: Callable[[], None]) -> int:
        """Start a rank in a session of its own. `disown` closes the host's files in a fork."""
        if self._template and self._is_own(spec):
            return _fork_rank(self._template, spec, theirs, disown)
        kind = _kind(spec)
        if spec.method == "spawn" or kind in self._unforkable:
            return spawn_rank(self.recipe, spec, theirs)
        if server := self._servers.get(kind):
            is_alike = _variables(server.first) == _variables(spec)
            if is_alike and (pid := server.start(spec, theirs)):
                return pid
            server.close()
        server = self._servers[kind] = ForkServer(spec)
        with server.far_end:
            orders = self.recipe, spec, theirs, server.far_end.fileno()
            pid = (self._early and self._early.start_rank(*orders)) or spawn_rank(*orders)
        self._loading[pid] = kind
        return pid

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
        if self._early:
            self._early.end_those_waiting()

    def finish(self) -> None:
        """The host's last act."""
        if self._early:
            self._early.dismiss()

    def _is_own(self, spec: RankSpec) -> bool:
        """Whether the host collected as this rank would. Under torchrun it has a rank's place."""
        if self._template is None or spec.is_worker or spec.hash_seed is not None:
            return False
        place = {name: spec.variables.get(name) for name in rank_variables.PLACE}
        is_here = spec.method == "forkserver" and place.items() <= os.environ.items()
        return is_here or spec.method == "fork"


def _fork_rank(
    template: Template, spec: RankSpec, theirs: Descriptors, disown: Callable[[], None]
) -> int:
    template.get_ready_to_fork()
    host = os.getpid()

    def run() -> int:
        disown()
        template.become_rank(spec, theirs, host)

    return fork(run)


def _kind(spec: RankSpec) -> Hashable:
    """Ranks of one kind come from one server."""
    if spec.method == "fork":
        return spec.is_worker, spec.hash_seed
    place = spec.size, spec.rank, spec.variables.get("GROUP_WORLD_SIZE")
    # A server keeps the patches that came before collection.
    return spec.is_worker, spec.hash_seed, place, spec.checks == "off"


def _variables(spec: RankSpec) -> dict[str, str] | None:
    """Those that a collection for this rank may have kept."""
    if spec.method == "fork":
        return None
    return {**spec.default_variables, **spec.variables, lifetime.WORLD_VARIABLE: ""}
