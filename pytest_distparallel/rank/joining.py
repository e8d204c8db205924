"""Binding a new rank to its device and its peers."""

from __future__ import annotations

import functools
import importlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel.internals import of_torch
from pytest_distparallel.rank import master_port
from pytest_distparallel.wire.specs import RankSpec
from pytest_distparallel.world import World

# The controller owns every deadline, and a rank at a debugger's prompt keeps its peers waiting.
_PATIENCE = timedelta(days=1)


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


@functools.cache
def open_store(rank: int, listener: int, makes_group: bool) -> dist.Store:
    """Connect to the world's store, which rank 0 serves, and have bare initialisations use it."""
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=rank == 0,
        timeout=_PATIENCE,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener if rank == 0 else None,
    )
    port = master_port.provide(rank, store, set_aside=not makes_group)
    # Each initialisation names its keys as the last one did, so each needs a prefix of its own.
    counters: dict[int, Iterator[int]] = defaultdict(itertools.count)

    def store_at(wanted: int, size: int) -> dist.Store | None:
        # By size, since a smaller world leaves some ranks out.
        return (
            dist.PrefixStore(f"init{size}.{next(counters[size])}", store)
            if wanted == port
            else None
        )

    of_torch.intercept_rendezvous(store_at)
    return store


def join(config: pytest.Config, spec: RankSpec, world: World, store: dist.Store) -> None:
    config.hook.pytest_distparallel_rank_setup(world=world)
    if not spec.init_process_group:
        return
    of_torch.set_default_group_timeout(_PATIENCE)
    # A conftest written for torchrun may have made the group while this rank collected.
    if not dist.is_initialized():
        dist.init_process_group(
            spec.backend,
            store=dist.PrefixStore("world", store),
            rank=spec.rank,
            world_size=spec.size,
            timeout=_PATIENCE,
            device_id=world.device if spec.bind_group_to_device else None,
        )
