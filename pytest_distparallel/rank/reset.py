"""Keeps what one test did from reaching the next: undo it, or have the ranks replaced."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest
from torch.compiler import is_compiling

from pytest_distparallel.comms.threads import active_threads
from pytest_distparallel.compat import interception, name_check, private_python, private_torch
from pytest_distparallel.compat.originals import sys, threading
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.rank.global_state import (
    Baseline,
    State,
    Switch,
    all_switches,
    changes_between,
    read_state,
)

_MASKS = Patch(
    Where.CHECKS, "`MaskBuffer.materialize_mask`", "To know when DTensor's caches must be cleared"
)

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
        self._knows_dtensor = not name_check.problems(name_check.DTENSOR)
        self._masks = EmbeddingMasks() if may_patch and self._knows_dtensor else None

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
        if not self._knows_dtensor and private_torch.is_dtensor_loaded():
            return "DTensor's caches cannot be cleared on this torch"
        made_group = self._group_seeds != private_torch.group_name_seeds()
        has_masks = self._masks is not None and self._masks.any_left_over()
        if has_masks or self._made_mesh or made_group:
            self._made_mesh, self._group_seeds = False, private_torch.group_name_seeds()
            self._clear_sharding_caches()
        private_torch.forget_sharded_rng()
        if private_torch.has_compiled():
            torch.compiler.reset()
        self._imports.drop_those_of_removed_modules()
        return self._baseline.restore()

    def before_new_mesh(self) -> None:
        """DTensor's caches take equal meshes for one, and would hand a test another's mesh.

        Clearing them after every test would triple the time of a small training step, so they are
        cleared only when they could mislead.
        """
        if self._knows_dtensor and dist.is_initialized():
            self._made_mesh = True
            self._clear_sharding_caches()

    def _group_timeouts(self) -> dict[dist.ProcessGroup, float | None]:
        groups = private_torch.live_groups()
        return {group: private_torch.group_timeout(group, self._device.type) for group in groups}

    def _clear_sharding_caches(self) -> None:
        caches = list(private_torch.sharding_caches())

        def clear_all() -> None:
            for clear in caches:
                clear()

        clear_all()
        # Each thread has caches of its own.
        if caches and self._device.type != "cpu":
            private_torch.run_on_backward_thread(self._device, clear_all)


class EmbeddingMasks:
    """DTensor's cached shardings hold a sharded embedding's mask until its output is reduced."""

    def __init__(self) -> None:
        self._used: dict[int, Any] | None = None
        # There, shardings with different masks are equal, so a cache gives one for the other.
        self._are_mixed_up = torch.__version__ < "2.11"
        self.any_left_over()

    def any_left_over(self) -> bool:
        """Whether the caches may hold a mask that was made since the last call."""
        if self._are_mixed_up:
            return True
        module: Any = sys.modules.get("torch.distributed.tensor._ops._mask_buffer")
        if module is None or self._used is None:
            if module is not None:
                self._watch(module.MaskBuffer)
            # Not watched so far.
            return True
        left_over = any(buffer.refcount for buffer in self._used.values())
        self._used.clear()
        return left_over

    def _watch(self, buffer_class: Any) -> None:
        self._used = used = {}
        materialize = buffer_class.materialize_mask

        def materialize_mask(buffer: Any, *arguments: Any, **keywords: Any) -> Any:
            if not is_compiling():
                used[id(buffer)] = buffer
            return materialize(buffer, *arguments, **keywords)

        _MASKS.set(buffer_class, "materialize_mask", materialize_mask)


@dataclass(eq=False)
class _Import:
    """One import, with all those that it leads to."""

    switches: Sequence[Switch]
    state_before: State
    threads_before: set[threading.Thread]
    modules: list[str] = field(default_factory=list)
    depth: int = 0


class ImportEffects:
    """A module that a test imports stays imported, so what it set up as it loaded must stay too.

    `sys.modules` after the test cannot tell the module's changes from the test's. Replacing the
    ranks on that doubt would hit any test that makes an optimizer, whose imports set a variable.
    """

    def __init__(self, baseline: Baseline, switches: Sequence[Switch]) -> None:
        self._baseline, self._switches = baseline, switches
        self._main = threading.get_ident()
        self._under_way: dict[int, _Import] = {}
        self._kept: list[_Import] = []
        # Those that imports have started.
        self.threads: set[threading.Thread] = set()
        private_torch.hide_from_compiler(ImportEffects._begin)
        private_torch.hide_from_compiler(ImportEffects._end)
        interception.watch_imports(self._begin, self._end)

    def drop_those_of_removed_modules(self) -> None:
        """Also of imports that failed. The next import of such a module runs it again."""
        for kept in list(self._kept):
            if not any(module in sys.modules for module in kept.modules):
                self._kept.remove(kept)
                self._baseline.drop(kept)

    def _begin(self, module: str) -> None:
        thread = threading.get_ident()
        if thread not in self._under_way:
            # On another thread, many switches are that thread's own, and some would start a device.
            switches = self._switches if thread == self._main else []
            before = read_state(switches), private_python.listed_threads()
            self._under_way[thread] = _Import(switches, *before)
        self._under_way[thread].modules.append(module)
        self._under_way[thread].depth += 1

    def _end(self, _module: str) -> None:
        thread = threading.get_ident()
        done = self._under_way[thread]
        done.depth -= 1
        if done.depth:
            return
        del self._under_way[thread]
        self.threads |= private_python.listed_threads() - done.threads_before
        before = done.state_before
        changes = changes_between(before, read_state(done.switches))
        # What the test had changed already is still the test's, or its value would leak.
        usual = self._baseline.state
        changes = {name: changes[name] for name in changes if before.get(name) == usual.get(name)}
        if changes:
            self._kept.append(done)
            self._baseline.keep(done, changes)
