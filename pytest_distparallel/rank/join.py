"""Binding a new rank to its device and its peers."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from pytest_distparallel.comms.recovery import break_off_waits
from pytest_distparallel.compat import private_torch, torch_originals
from pytest_distparallel.compat.originals import functools, os
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.devices import CPU_BACKEND_CLASS
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import master_port
from pytest_distparallel.world import World

_THREADS = Patch(
    Where.CHECKS,
    "`ProcessGroupGloo.__init__`",
    "gloo's threads start under `SCHED_BATCH`, which makes small collectives faster",
)
_C10D = Patch(
    Where.CHECKS,
    "c10d's default timeout, and its log of failed calls",
    "The plugin owns every deadline, and reports the cause once",
)


def intercept_backend_start(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Make every backend of the class with this name, and so its threads, inside `context()`."""
    backend = getattr(distributed_c10d, name, None)
    if backend is None:
        return
    construct = backend.__init__

    @functools.wraps(construct)
    def observed(*arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        with context():
            construct(*arguments, **keywords)

    _THREADS.set(backend, "__init__", observed)


def set_default_group_timeout(timeout: timedelta) -> None:
    """New groups do not inherit the default group's timeout, and NCCL's own is 10 minutes."""
    _C10D.set(distributed_c10d, "_get_default_timeout", lambda *_, **__: timeout)


def mute_call_log() -> None:
    """torch logs each failed call for nobody; pytest would capture it as noise on every peer."""
    _C10D.set(private_torch.log_of_failed_calls(), "disabled", True)


def bind_device(spec: RankSpec) -> World:
    for module in spec.imports:
        importlib.import_module(module)
    # A forked rank's torch read this variable before it was set.
    threads = os.environ["OMP_NUM_THREADS"].partition(",")[0]
    torch.set_num_threads(max(int(threads), 1) if threads.isdecimal() else 1)
    device = torch.device(spec.device_type)
    if spec.device_index is not None:
        device = torch.device(spec.device_type, spec.device_index)
        module = torch.get_device_module(device)
        getattr(module, "set_device", torch.accelerator.set_device_index)(spec.device_index)
    capabilities = frozenset(spec.capabilities)
    return World(
        spec.rank, spec.size, spec.local_rank, device, spec.backend, capabilities, node=spec.node
    )


def join(config: pytest.Config, spec: RankSpec, world: World, listener: int) -> None:
    master_port.provide(spec, listener)
    store = master_port.world_store()
    is_stock = spec.checks == "off"
    if not is_stock:
        mute_call_log()
        intercept_backend_start(CPU_BACKEND_CLASS, making_patient_threads)
    config.hook.pytest_distparallel_rank_setup(world=world)
    if not spec.init_process_group:
        return
    if not is_stock:
        set_default_group_timeout(master_port.PATIENCE)
    # A conftest written for torchrun may have made the group while this rank collected.
    if not dist.is_initialized():
        dist.init_process_group(
            spec.backend,
            store=dist.PrefixStore("world", store),
            rank=spec.rank,
            world_size=spec.size,
            timeout=master_port.PATIENCE,
            device_id=world.device if spec.bind_group_to_device else None,
        )
        if spec.may_die:
            # The rewritten NCCL binds a group unasked, and the dead would have to join each split.
            world.group.bound_device_id = None


def leave(is_in_step: bool) -> None:
    """Groups that are left to the destructors can abort the process, or wait for ever."""
    if not is_in_step:
        break_off_waits()
    if private_torch.live_groups():
        torch_originals.dist.destroy_process_group()


@contextlib.contextmanager
def making_patient_threads() -> Iterator[None]:
    """Keeps gloo's threads from taking the core of the thread that has just woken them.

    With more threads than cores, gloo's I/O thread otherwise spins on a lock that the preempted
    thread holds. A thread inherits its maker's policy, so only a group's own threads get this one.
    Pinning ranks to cores instead would hurt uneven ranks and xdist.
    """
    __tracebackhide__ = True
    has_changed = hasattr(os, "SCHED_BATCH") and _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        if has_changed:
            _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _change_policy(expected: int, wanted: int) -> bool:
    """The calling thread's, unless the user has chosen another or the system refuses."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == expected:
            os.sched_setscheduler(0, wanted, os.sched_param(0))
            return True
    return False
