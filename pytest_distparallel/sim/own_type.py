"""Registers the device as `sim`, and its backend as `simccl`, as a vendor's package would."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.sim.building import Unavailable
from pytest_distparallel.sim.extension import extension

_GROUPS = Patch(
    Where.SIM,
    "gloo's list of devices, and `ProcessGroup._register_backend`",
    "`simccl` becomes a group's default backend as NCCL does, and gloo works beside it",
)


def check() -> None:
    if (other := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise Unavailable(f"torch has room for one outside device, and {other} has it")


def register() -> None:
    from pytest_distparallel.sim import device_module

    torch.utils.rename_privateuse1_backend("sim")
    extension().register_device("sim")
    # torch looks these up by name. Without the last, activation checkpointing does not replay the
    # device's random numbers.
    vars(device_module).update(
        _lazy_init=extension().initialize,
        _is_in_bad_fork=extension().is_in_bad_fork,
        _initialized=True,
    )
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # The first becomes the device's default.
    for name in dict.fromkeys([backend_name(), "simccl"]):
        dist.Backend.register_backend(name, _create_backend, extended_api=True, devices=["sim"])
    # A bound world can make a gloo group only if gloo lists its device, as it lists CUDA.
    capabilities = dist.Backend.backend_capability
    _GROUPS.set_item(capabilities, "gloo", [*capabilities["gloo"], "sim"])
    _prefer_own_backend()


def backend_name() -> str:
    """Reports and known failures must be able to tell when the release's default is overridden."""
    is_rewritten = extension().is_rewritten()
    if is_rewritten == extension().is_rewritten_by_default():
        return "simccl"
    return "simccl2" if is_rewritten else "simccl-legacy"


def _create_backend(request: Any, _options: object) -> Any:
    options = extension().Simccl.Options()
    options._timeout = request.timeout
    options.global_ranks_in_group = members = request.global_ranks_in_group
    options.split_from = _backend_to_split(request)
    rank, device = request.group_rank, None
    if extension().binds_itself():
        if request.process_group.bound_device_id is None:
            index = int(os.environ.get("LOCAL_RANK", members[rank] if members else rank))
            count = extension().device_count()
            request.process_group.bound_device_id = torch.device("sim", index % count)
        device = request.process_group.bound_device_id
    return extension().Simccl(request.store, rank, request.group_size, options, device)


def _backend_to_split(request: Any) -> Any:
    """The default group's backend, if torch means the one that it asks for to be split from it."""
    # torch tells a backend from outside only from 2.14.
    if hasattr(request, "split_from"):
        return request.split_from
    find: Any = dist.distributed_c10d._get_split_source
    world = dist.group.WORLD
    return find(world) if world and world.bound_device_id else None


def _prefer_own_backend() -> None:
    """As torch does for NCCL. With no backend named it would choose gloo, and DDP would fail."""
    register = dist.ProcessGroup._register_backend

    def _register_backend(group: Any, device: Any, kind: Any, *backend: Any) -> None:
        register(group, device, kind, *backend)
        if device.type == "sim" and kind == dist.ProcessGroup.BackendType.CUSTOM:
            group._set_default_backend(kind)

    _GROUPS.set(dist.ProcessGroup, "_register_backend", _register_backend)
