"""A host's choice, for each rank, of the quickest way to start it that is right."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pytest_distparallel.host.forkserver import ForkServer
from pytest_distparallel.host.spawn import spawn_rank
from pytest_distparallel.rank.link import Descriptors
from pytest_distparallel.wire import rank_variables
from pytest_distparallel.wire.specs import RankSpec, SpawnRecipe

if TYPE_CHECKING:
    from pytest_distparallel.host.fork import Template


class Starter:
    def __init__(self, recipe: SpawnRecipe, template: Template | None = None) -> None:
        """`template` is the host's own collection, if it is fit to fork."""
        self._recipe, self._template = recipe, template
        self._servers: dict[tuple[object, ...], ForkServer] = {}
        self._imported_late: dict[str, None] = {}

    @property
    def servers(self) -> set[int]:
        """Their process ids."""
        return {server.pid for server in self._servers.values()} - {0}

    def note_import(self, module: str) -> None:
        # On an accelerator a late import may initialise the driver, and spoil later forks.
        if self._recipe.on_cpu:
            self._imported_late[module] = None
            if self._template and not self._servers:
                self._template.preload(module)

    def expect(self, specs: Sequence[RankSpec]) -> None:
        """Servers repeat late imports only when they are needed, and then side by side."""
        for spec in specs:
            source = self._template if self._is_own(spec) else self._servers.get(_place(spec))
            for module in self._imported_late:
                if source:
                    source.preload(module)

    def start(self, spec: RankSpec, theirs: Descriptors, disown: Callable[[], None]) -> int:
        """Start a rank in a session of its own. `disown` closes the host's files in a fork."""
        recipe = self._recipe
        if self._template and self._is_own(spec):
            return self._template.start(spec, theirs, disown)
        if recipe.method == "spawn":
            return spawn_rank(recipe, spec, theirs)
        if server := self._servers.get(_place(spec)):
            if server.can_serve(spec) and (pid := server.start(spec, theirs)):
                return pid
            server.close()
        server = self._servers[_place(spec)] = ForkServer(spec)
        with server.far_end:
            return spawn_rank(recipe, spec, theirs, server.far_end.fileno())

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def _is_own(self, spec: RankSpec) -> bool:
        """Whether the host collected as this rank would: under torchrun, or for a worker."""
        if self._template is None or self._recipe.method == "fork":
            return self._template is not None
        if spec.hash_seed is not None:
            return False
        wanted = {
            name: spec.variables[name] for name in rank_variables.PLACE & spec.variables.keys()
        }
        return wanted.items() <= os.environ.items()


def _place(spec: RankSpec) -> tuple[object, ...]:
    # A server keeps its first rank's hash seed, and the patches that came before collection.
    is_stock = spec.checks == "off"
    return spec.size, spec.rank, spec.is_worker, spec.is_like_torchruns, spec.hash_seed, is_stock
