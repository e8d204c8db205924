"""Loads the extension, and registers the device and its backend with torch."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from pytest_distparallel.sim import building


def extension() -> Any:
    return sys.modules[building.MODULE]


def load(announce: Callable[[str], None]) -> None:
    """Does nothing the second time. Uses no device, so the process can still be forked."""
    if building.MODULE in sys.modules:
        return
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        raise building.Unavailable(f"torch cannot be imported ({error})") from None
    building.check_torch(torch.__version__, dist.is_available() and dist.is_gloo_available())
    if (other := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise building.Unavailable(f"torch has room for one outside device, and {other} has it")
    spec = importlib.util.spec_from_file_location(building.MODULE, building.built(announce))
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise building.Unavailable(f"{error}; delete {spec.origin} to build it again") from None
    sys.modules[building.MODULE] = module
    from pytest_distparallel.sim import device_module

    torch.utils.rename_privateuse1_backend("sim")
    module.register_device()
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dist.Backend.register_backend("simccl", _create_backend, devices=["sim"])
    # A bound world can make a gloo group only if gloo lists its device, as it lists CUDA.
    dist.Backend.backend_capability["gloo"].append("sim")
    _make_simccl_the_default_backend()
    _let_gloo_groups_split()


def _create_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    import torch.distributed as dist

    # torch has ProcessGroupNCCL split a bound default group, and leaves others to do so themselves.
    world = dist.group.WORLD
    if world is not None and (parent := dist.distributed_c10d._get_split_source(world)):
        parent.perform_nocolor_split(world.bound_device_id)
    return extension().Simccl(_connect(store, rank, size, timeout), _connect)


def _connect(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    import torch.distributed as dist

    # A split gives one store to all of a group's backends, of which another may be gloo.
    return dist.ProcessGroupGloo(dist.PrefixStore("simccl", store), rank, size, timeout)


def _make_simccl_the_default_backend() -> None:
    """As torch makes NCCL that of any group that has it (_new_process_group_helper).

    With no backend named it would choose gloo, which such a group lacks, and DDP would fail.
    """
    import torch.distributed as dist

    register = dist.ProcessGroup._register_backend

    def _register_backend(group: Any, device: Any, kind: Any, *backend: Any) -> None:
        register(group, device, kind, *backend)
        if device.type == "sim" and kind == dist.ProcessGroup.BackendType.CUSTOM:
            group._set_default_backend(kind)

    dist.ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign,assignment]


def _let_gloo_groups_split() -> None:
    """Only a process's first gloo backend works out its ranks, and that may be one of our wires.

    Any other default group's has none, and crashes in a split (ProcessGroupGloo::groupRanks).
    """
    import torch.distributed as dist

    split = dist.ProcessGroup.split_group

    def split_group(group: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        for backend in map(group._get_backend, group._device_types):
            if isinstance(backend, dist.ProcessGroupGloo):
                backend.options.global_ranks_in_group = dist.get_process_group_ranks(group)
        return split(group, *arguments, **keywords)

    dist.ProcessGroup.split_group = split_group  # type: ignore[method-assign,assignment]
