"""Keeps what one test did from reaching the next: undo it, or have the ranks replaced."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Generator
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel.internals import of_torch
from pytest_distparallel.rank.switches import all_switches
from pytest_distparallel.rank.threads import active_threads

# Groups are never destroyed, as meshes cache them. Each costs descriptors and threads.
_MAX_LEAKED_GROUPS = 32
_UNREADABLE = object()

# Switches by their name, and environment variables by theirs in bytes.
State = dict[Any, Any]


class Reset:
    """A pytest plugin, so that it sees what fixtures of a wider scope set up on purpose."""

    def __init__(self, device: torch.device) -> None:
        self._switches = list(all_switches(device))
        self._initial = self._baseline = self._read()
        self._fixture_changes: dict[object, State] = {}
        self._known_threads = set(threading.enumerate())
        self._device = device
        self._groups = self._group_timeouts()
        self._group_seeds = of_torch.group_name_seeds()
        self._leaked_groups = 0
        self._made_mesh = False
        self._masks = of_torch.EmbeddingMasks()
        self._watch_meshes()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        before, threads = self._read(), set(threading.enumerate())
        try:
            return (yield)
        finally:
            after = self._read()
            self._known_threads |= set(threading.enumerate()) - threads
            self._fixture_changes[fixturedef] = {
                name: after.get(name)
                for name in before.keys() | after.keys()
                if before.get(name) != after.get(name)
            }
            self._update_baseline()

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if self._fixture_changes.pop(fixturedef, None):
            self._update_baseline()

    def _update_baseline(self) -> None:
        state = dict(self._initial)
        for changes in self._fixture_changes.values():
            state.update(changes)
        self._baseline = {name: value for name, value in state.items() if value is not None}

    def put_back(self) -> str | None:
        """Undo the test's changes, or say which cannot be undone."""
        before, self._groups = self._groups, self._group_timeouts()
        self._leaked_groups += len(self._groups.keys() - before.keys())
        if not before.items() <= self._groups.items():
            return "a group was destroyed, or its timeout changed"
        if self._leaked_groups > _MAX_LEAKED_GROUPS:
            return "too many groups were made"
        if of_torch.groups_in_a_batch():
            return "a batch of calls was left open"
        if set(active_threads()) - self._known_threads:
            return "a thread is still running"
        made_group = self._group_seeds != of_torch.group_name_seeds()
        if self._masks.any_left_over() or self._made_mesh or made_group:
            self._made_mesh, self._group_seeds = False, of_torch.group_name_seeds()
            self._clear_sharding_caches()
        of_torch.forget_sharded_rng()
        if of_torch.has_compiled():
            torch.compiler.reset()
        return self._restore()

    def _group_timeouts(self) -> dict[dist.ProcessGroup, float | None]:
        groups = of_torch.live_groups()
        return {group: of_torch.group_timeout(group, self._device.type) for group in groups}

    def _read(self) -> State:
        # The dict behind os.environ: going through its mapping methods is far slower.
        state: State = os.environb._data.copy()  # type: ignore[attr-defined]
        state.pop(b"PYTEST_CURRENT_TEST", None)
        for switch in self._switches:
            state[switch.name] = _value_of(switch.read)
        return state

    def _restore(self) -> str | None:
        wanted, state = self._baseline, self._read()
        if state == wanted:
            return None
        for name in state.keys() - wanted.keys():
            del os.environb[name]
        for name, value in wanted.items():
            if isinstance(name, bytes) and state.get(name) != value:
                os.environb[name] = value
        # Each is read again, since writing one can change another.
        for switch in self._switches:
            if switch.write and _value_of(switch.read) != wanted[switch.name]:
                with contextlib.suppress(Exception):
                    switch.write(wanted[switch.name])
        stuck = (s.name for s in self._switches if _value_of(s.read) != wanted[s.name])
        return next((f"{name} cannot be put back" for name in stuck), None)

    def _watch_meshes(self) -> None:
        """DTensor's caches take equal meshes for one, and would hand a test another's mesh.

        Clearing them after every test would triple the time of a small training step, so they are
        cleared only when they could mislead.
        """
        initialise = DeviceMesh.__init__

        @functools.wraps(initialise)
        def watched(mesh: DeviceMesh, /, *arguments: Any, **keywords: Any) -> None:
            __tracebackhide__ = True
            if not of_torch.is_mesh_slice(keywords) and dist.is_initialized():
                self._made_mesh = True
                self._clear_sharding_caches()
            initialise(mesh, *arguments, **keywords)

        DeviceMesh.__init__ = watched  # type: ignore[method-assign,assignment]

    def _clear_sharding_caches(self) -> None:
        caches = list(of_torch.sharding_caches())

        def clear_all() -> None:
            for clear in caches:
                clear()

        clear_all()
        # Each thread has caches of its own.
        if caches and self._device.type != "cpu":
            of_torch.run_on_backward_thread(self._device, clear_all)


def _value_of(read: Any) -> object:
    try:
        return read()
    except Exception:
        # torch refuses to read some precision flags once the old and the new kind are mixed.
        return _UNREADABLE
