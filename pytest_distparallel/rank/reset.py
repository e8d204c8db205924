"""Keeps what one test did from reaching the next: undo it, or have the ranks replaced."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from pytest_distparallel.comms.threads import active_threads
from pytest_distparallel.compat import (
    name_check,
    of_dtensor,
    private_python,
    private_torch,
    relied_on,
)
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.rank.baseline import Baseline, changes_between, read_state
from pytest_distparallel.rank.import_effects import ImportEffects
from pytest_distparallel.rank.switches import all_switches

# Groups are never destroyed, as meshes cache them. Each costs descriptors and threads.
_MAX_LEAKED_GROUPS = 32


class Reset:
    """A pytest plugin, so that it sees what fixtures of a wider scope set up on purpose."""

    def __init__(self, device: torch.device, may_patch: bool) -> None:
        self._switches = list(all_switches(device))
        self._baseline = Baseline(self._switches)
        self._imports = ImportEffects(self._baseline, self._switches)
        self._known_threads = private_python.listed_threads()
        self._device = device
        self._groups = self._group_timeouts()
        self._group_seeds = private_torch.group_name_seeds()
        self._leaked_groups = 0
        self._made_mesh = False
        self._knows_dtensor = not name_check.problems(relied_on.DTENSOR)
        may_patch &= self._knows_dtensor
        self._masks = of_dtensor.EmbeddingMasks() if may_patch else None
        if may_patch:
            of_dtensor.watch_new_meshes(self._before_new_mesh)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        before, threads = read_state(self._switches), private_python.listed_threads()
        try:
            return (yield)
        finally:
            self._known_threads |= private_python.listed_threads() - threads
            self._baseline.keep(fixturedef, changes_between(before, read_state(self._switches)))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._baseline.drop(fixturedef)

    def put_back(self) -> str | None:
        """Undo the test's changes, or say which cannot be undone."""
        before, self._groups = self._groups, self._group_timeouts()
        self._leaked_groups += len(self._groups.keys() - before.keys())
        if not before.items() <= self._groups.items():
            return "a group was destroyed, or its timeout changed"
        if self._leaked_groups > _MAX_LEAKED_GROUPS:
            return "too many groups were made"
        if private_torch.groups_in_a_batch():
            return "a batch of calls was left open"
        if set(active_threads()) - self._known_threads - self._imports.threads:
            return "a thread is still running"
        if not self._knows_dtensor and of_dtensor.is_loaded():
            return "DTensor's caches cannot be cleared on this torch"
        made_group = self._group_seeds != private_torch.group_name_seeds()
        has_masks = self._masks is not None and self._masks.any_left_over()
        if has_masks or self._made_mesh or made_group:
            self._made_mesh, self._group_seeds = False, private_torch.group_name_seeds()
            self._clear_sharding_caches()
        of_dtensor.forget_sharded_rng()
        if private_torch.has_compiled():
            torch.compiler.reset()
        self._imports.drop_those_of_removed_modules()
        return self._baseline.restore()

    def _group_timeouts(self) -> dict[dist.ProcessGroup, float | None]:
        groups = private_torch.live_groups()
        return {group: private_torch.group_timeout(group, self._device.type) for group in groups}

    def _before_new_mesh(self) -> None:
        """DTensor's caches take equal meshes for one, and would hand a test another's mesh.

        Clearing them after every test would triple the time of a small training step, so they are
        cleared only when they could mislead.
        """
        if dist.is_initialized():
            self._made_mesh = True
            self._clear_sharding_caches()

    def _clear_sharding_caches(self) -> None:
        caches = list(of_dtensor.sharding_caches())

        def clear_all() -> None:
            for clear in caches:
                clear()

        clear_all()
        # Each thread has caches of its own.
        if caches and self._device.type != "cpu":
            private_torch.run_on_backward_thread(self._device, clear_all)
