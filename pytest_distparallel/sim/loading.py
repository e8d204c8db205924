"""Loads the extension, and registers the device and its backend with torch.

torch is imported late, so that it can be said plainly if it is missing or will not do.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

from pytest_distparallel.compat import name_check
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.sim import building
from pytest_distparallel.sim.extension import extension, import_from, is_imported, outside_device

_GROUPS = Patch(
    Where.SIM,
    "gloo's list of devices; `ProcessGroup._register_backend` and `split_group`",
    "`simccl` becomes a group's default backend as NCCL does, and gloo works beside it",
)


def load(announce: Callable[[str], None]) -> None:
    """Does nothing the second time. Uses no device, so the process can still be forked."""
    if is_imported():
        return
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        raise building.Unavailable(f"torch cannot be imported ({error})") from None
    building.check_torch(torch.__version__, dist.is_available() and dist.is_gloo_available())
    name_check.require(name_check.SIM, building.Unavailable)
    if other := outside_device():
        raise building.Unavailable(f"torch has room for one outside device, and {other} has it")
    import_from(building.built(announce))
    from pytest_distparallel.sim import device_module

    torch.utils.rename_privateuse1_backend("sim")
    extension().register_device()
    register_device_module("sim", device_module, extension().initialize, extension().is_in_bad_fork)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # The first becomes the device's default.
    for name in dict.fromkeys([backend_name(), "simccl"]):
        dist.Backend.register_backend(name, _create_backend, extended_api=True, devices=["sim"])
    # A bound world can make a gloo group only if gloo lists its device, as it lists CUDA.
    list_device_for_backend("sim", "gloo")
    # As torch does for NCCL (_new_process_group_helper). With no backend named it would choose
    # gloo, which such a group lacks, and DDP would fail.
    prefer_backend_of("sim")
    before_each_split(_tell_gloo_its_ranks)


def backend_name() -> str:
    """Reports and known failures must be able to tell when the release's default is overridden."""
    is_rewritten = extension().is_rewritten()
    if is_rewritten == extension().is_rewritten_by_default():
        return "simccl"
    return "simccl2" if is_rewritten else "simccl-legacy"


def _create_backend(request: Any, _options: object) -> Any:
    import torch

    # torch has ProcessGroupNCCL split a bound default group, and leaves others to do so themselves.
    if parent := backend_to_split(request):
        parent.perform_nocolor_split(torch.device("sim", extension().current_device()))
    rank, members = request.group_rank, request.global_ranks_in_group
    global_rank = members[rank] if members else rank
    if extension().binds_itself() and request.process_group.bound_device_id is None:
        index = int(os.environ.get("LOCAL_RANK", global_rank)) % extension().device_count()
        request.process_group.bound_device_id = torch.device("sim", index)
    wire = _connect(request.store, rank, request.group_size, request.timeout)
    return extension().Simccl(wire, _connect, global_rank)


def _connect(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    import torch.distributed as dist

    # A split gives one store to all of a group's backends, of which another may be gloo.
    return dist.ProcessGroupGloo(dist.PrefixStore("simccl", store), rank, size, timeout)


def _tell_gloo_its_ranks(group: Any, backend: Any) -> None:
    """Only a process's first gloo backend works out its ranks, and that may be one of our wires.

    Any other default group's has none, and crashes in a split (ProcessGroupGloo::groupRanks).
    """
    import torch.distributed as dist

    if isinstance(backend, dist.ProcessGroupGloo):
        backend.options.global_ranks_in_group = dist.get_process_group_ranks(group)


def register_device_module(
    device_type: str,
    module: ModuleType,
    initialise: Callable[[], None],
    is_in_bad_fork: Callable[[], bool],
) -> None:
    """Make `module` what `torch.get_device_module(device_type)` gives."""
    import torch

    # torch looks these up by name. Without the last, activation checkpointing does not replay the
    # device's random numbers.
    vars(module).update(_lazy_init=initialise, _is_in_bad_fork=is_in_bad_fork, _initialized=True)
    torch._register_device_module(device_type, module)


def list_device_for_backend(device_type: str, backend: str) -> None:
    import torch.distributed as dist

    capabilities = dist.Backend.backend_capability
    _GROUPS.set_item(capabilities, backend, [*capabilities[backend], device_type])


def backend_to_split(request: Any) -> Any:
    """The default group's backend, if torch means the one that it asks for to be split from it."""
    import torch.distributed as dist

    # torch tells a backend from outside only from 2.14.
    if hasattr(request, "split_from"):
        return request.split_from
    find: Any = dist.distributed_c10d._get_split_source
    world = dist.group.WORLD
    return find(world) if world and world.bound_device_id else None


def prefer_backend_of(device_type: str) -> None:
    """Make the device's own backend the default one of any group that has it."""
    import torch.distributed as dist

    register = dist.ProcessGroup._register_backend

    def _register_backend(group: Any, device: Any, kind: Any, *backend: Any) -> None:
        register(group, device, kind, *backend)
        if device.type == device_type and kind == dist.ProcessGroup.BackendType.CUSTOM:
            group._set_default_backend(kind)

    _GROUPS.set(dist.ProcessGroup, "_register_backend", _register_backend)


def before_each_split(prepare: Callable[[Any, Any], None]) -> None:
    """Call `prepare(group, backend)` for each backend of a group that is about to be split."""
    import torch.distributed as dist

    split = dist.ProcessGroup.split_group

    def split_group(group: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        for backend in map(group._get_backend, group._device_types):
            prepare(group, backend)
        return split(group, *arguments, **keywords)

    _GROUPS.set(dist.ProcessGroup, "split_group", split_group)
