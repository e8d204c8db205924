"""Loads the extension, and registers the device and its backend with torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from pytest_distparallel.compat import name_check, of_torch_porting, relied_on
from pytest_distparallel.sim import building
from pytest_distparallel.sim.extension import extension, import_from, is_imported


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
    name_check.require(relied_on.SIM, building.Unavailable)
    if other := of_torch_porting.outside_device():
        raise building.Unavailable(f"torch has room for one outside device, and {other} has it")
    import_from(building.built(announce))
    from pytest_distparallel.sim import device_module

    torch.utils.rename_privateuse1_backend("sim")
    extension().register_device()
    of_torch_porting.register_device_module(
        "sim", device_module, extension().initialize, extension().is_in_bad_fork
    )
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # The first becomes the device's default.
    for name in dict.fromkeys([backend_name(), "simccl"]):
        dist.Backend.register_backend(name, _create_backend, extended_api=True, devices=["sim"])
    # A bound world can make a gloo group only if gloo lists its device, as it lists CUDA.
    of_torch_porting.list_device_for_backend("sim", "gloo")
    # As torch does for NCCL (_new_process_group_helper). With no backend named it would choose
    # gloo, which such a group lacks, and DDP would fail.
    of_torch_porting.prefer_backend_of("sim")
    of_torch_porting.before_each_split(_tell_gloo_its_ranks)


def backend_name() -> str:
    """Reports and known failures must be able to tell when the release's default is overridden."""
    is_rewritten = extension().is_rewritten()
    if is_rewritten == extension().is_rewritten_by_default():
        return "simccl"
    return "simccl2" if is_rewritten else "simccl-legacy"


def _create_backend(request: Any, _options: object) -> Any:
    import torch

    # torch has ProcessGroupNCCL split a bound default group, and leaves others to do so themselves.
    if parent := of_torch_porting.backend_to_split(request):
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
