"""Puts simccl where torch looks for NCCL or XCCL, so that torch's own code makes the groups."""

from __future__ import annotations

import zlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants, distributed_c10d

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.sim.extension import extension
from pytest_distparallel.sim.refusals import refusing

_BACKEND = Patch(
    Where.POSING,
    "`ProcessGroupNCCL` or `ProcessGroupXCCL`, and whether c10d has it",
    '`"nccl"` or `"xccl"` is the simulated backend',
)

_NCCL_VERSION = 2, 28, 9


def supply(device_type: str) -> None:
    backend = extension().Simccl
    is_nccl = device_type == "cuda"
    name = "ProcessGroupNCCL" if is_nccl else "ProcessGroupXCCL"
    backend.__name__ = backend.__qualname__ = name
    has_rewrite = is_nccl and hasattr(distributed_c10d, "_create_nccl2_process_group")
    for module in (torch._C._distributed_c10d, distributed_c10d, dist):
        for each in [name, *[f"{name}2"] * has_rewrite]:
            _BACKEND.set(module, each, backend)
    _BACKEND.set(distributed_c10d, "_NCCL_AVAILABLE", is_nccl)
    _BACKEND.set(distributed_c10d, "_XCCL_AVAILABLE", not is_nccl)
    if is_nccl:
        _supply_nccl(backend)


def _supply_nccl(backend: Any) -> None:
    major, minor, patch = _NCCL_VERSION
    _BACKEND.set(torch._C, "_nccl_version", lambda: major << 32 | minor << 16 | patch)
    _BACKEND.set(torch._C, "_nccl_version_suffix", lambda: b"")
    backend.get_build_nccl_version = backend.get_runtime_nccl_version = staticmethod(
        lambda: _NCCL_VERSION
    )
    for number, policy in enumerate(("DEFAULT", "EFFICIENCY", "ZERO")):
        setattr(backend, f"NCCL_CTA_POLICY_{policy}", number)
    backend._comm_ptr = refusing("NCCL's own communicator")
    backend.register_mem_pool = backend.deregister_mem_pool = refusing("memory pools")
    # TORCH_DISTRIBUTED_DEBUG=DETAIL logs it for each object that is sent.
    _BACKEND.set(torch._C._distributed_c10d, "_hash_tensors", _checksum)
    if hasattr(distributed_c10d, "_NCCL_LEGACY_AVAILABLE"):
        _BACKEND.set(distributed_c10d, "_NCCL_LEGACY_AVAILABLE", not extension().is_rewritten())
    for module in (constants, distributed_c10d):
        _BACKEND.set(module, "default_pg_nccl_timeout", timedelta(minutes=10))


def _checksum(tensors: list[torch.Tensor]) -> int:
    return zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))
