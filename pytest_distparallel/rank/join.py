"""Binding a new rank to its device and its peers."""

from __future__ import annotations

import importlib
import os

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel.comms.recovery import break_off_waits
from pytest_distparallel.compat import private_torch, torch_originals
from pytest_distparallel.devices import CPU_BACKEND_CLASS
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import master_port
from pytest_distparallel.rank.scheduling import making_patient_threads
from pytest_distparallel.world import World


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
    return World(spec.rank, spec.size, spec.local_rank, device, spec.backend, capabilities)


def join(config: pytest.Config, spec: RankSpec, world: World, listener: int) -> None:
    master_port.provide(spec, listener)
    store = master_port.world_store()
    is_stock = spec.checks == "off"
    if not is_stock:
        private_torch.mute_call_log()
        private_torch.intercept_backend_start(CPU_BACKEND_CLASS, making_patient_threads)
    config.hook.pytest_distparallel_rank_setup(world=world)
    if not spec.init_process_group:
        return
    if not is_stock:
        private_torch.set_default_group_timeout(master_port.PATIENCE)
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
