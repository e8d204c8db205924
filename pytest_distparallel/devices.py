"""Which device and backend a run uses. The only file that knows vendors."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

CPU_WORLD_SIZE = 4
_DTYPES = frozenset({"bfloat16", "float16", "float64"})
_IPEX = "intel_extension_for_pytorch"
_CCL_BINDINGS = "oneccl_bindings_for_pytorch"
_VISIBILITY_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


@dataclass(frozen=True)
class Device:
    """A kind of device that ranks can run on."""

    type: str
    # How many there are on this machine; None if any number of ranks may share it.
    count: int | None = None
    # The default backend; None leaves it to torch.
    backend: str | None = None
    name: str = ""
    capabilities: frozenset[str] = _DTYPES | {"point_to_point"}
    # Where its tensors live, if not on a torch device called `type`.
    torch_type: str | None = None
    # The variable that narrows a process to some of the devices.
    visibility_variable: str | None = None
    # Whether waiting for a collective only orders it on a stream, without blocking the host.
    asynchronous: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "capabilities", frozenset(self.capabilities))

    @property
    def tensor_type(self) -> str:
        return self.torch_type or self.type


CPU = Device("cpu", backend="gloo", name="CPU")


@dataclass(frozen=True)
class Survey:
    """What this machine's torch offers."""

    torch_version: str
    # The accelerator that torch was built for, even if none is present, or the one named.
    accelerator: Device | None
    # Each available backend, with the device types that it serves.
    backends: Mapping[str, Sequence[str]]
    default_backends: Mapping[str, str]
    ipex_version: str | None = None
    has_ccl_bindings: bool = False


@dataclass(frozen=True)
class Selection:
    """The decision: what ranks will run on, and how many there may be."""

    device: Device
    backend: str
    world_size: int
    cap: int | None
    # Whether each rank needs a device to itself.
    exclusive: bool
    rank_imports: tuple[str, ...] = ()
    fallback: str | None = None

    @property
    def binds_group_to_device(self) -> bool:
        # With a bound device, meshes make their groups by splitting, which only NCCL can do.
        return self.backend == "nccl"

    @property
    def capabilities(self) -> frozenset[str]:
        backend = _backend_for(self.backend, self.device.tensor_type)
        found = self.device.capabilities
        if backend in ("gloo", "nccl", "xccl"):
            found |= {"flight_recorder"}
        if backend == "gloo" and self.device.tensor_type != "cpu":
            found -= {"point_to_point", "shard_all_to_all"}
        return found


class DeviceError(Exception):
    """The device or backend that was asked for cannot be used."""


def select(
    survey: Survey,
    device: str | None,
    backend: str | None,
    world_size: int | None,
    machine_ranks: int | None = None,
) -> Selection:
    """Decide what to run on. `machine_ranks` is this machine's share of a larger world."""
    backends = dict(survey.backends)
    has_ipex = _ipex_matches(survey)
    if has_ipex and survey.has_ccl_bindings and "xccl" not in backends:
        backends["ccl"] = ["xpu"]
    for name in _backend_names(backend):
        if name not in backends:
            raise DeviceError(
                f"--dist-backend={backend}: torch {survey.torch_version} has no {name} backend "
                f"here; use {_one_of(sorted(backends))}, or register it with --dist-import"
            )

    def attempt(candidate: Device, may_share: bool) -> Selection:
        chosen = backend or _default_backend(candidate, survey, backends)
        name = _backend_for(chosen, candidate.tensor_type)
        if candidate.count == 0:
            raise DeviceError(f"no {candidate.type} device is visible")
        if name not in backends or candidate.tensor_type not in backends[name]:
            raise DeviceError(f"no available {chosen} backend serves {candidate.type}")
        shared = may_share and name == "gloo" and candidate.tensor_type != "cpu"
        size = world_size or candidate.count or CPU_WORLD_SIZE
        needed = machine_ranks or size
        if candidate.count is not None and candidate.count < needed and not shared:
            raise DeviceError(
                f"{needed} ranks need {needed} {candidate.type} devices, "
                f"and {candidate.count} {'is' if candidate.count == 1 else 'are'} visible"
            )
        # On CPU, IPEX does nothing until a test calls it, and it takes seconds to import.
        imports = (_IPEX,) if has_ipex and candidate.tensor_type == "xpu" else ()
        return Selection(
            candidate,
            chosen,
            size,
            cap=world_size or candidate.count,
            exclusive=candidate.count is not None and not shared,
            rank_imports=(*imports, _CCL_BINDINGS) if name == "ccl" and imports else imports,
        )

    accelerator = survey.accelerator
    if device is not None:
        named = accelerator if accelerator and accelerator.type == device else None
        if named is None and device != "cpu":
            found = ["cpu", *([accelerator.type] if accelerator and accelerator.count else [])]
            raise DeviceError(
                f"--dist-device={device}: torch {survey.torch_version} has no such device here; "
                f"use {_one_of(found)}, or register it with --dist-import"
            )
        try:
            return attempt(named or CPU, may_share=True)
        except DeviceError as error:
            raise DeviceError(
                f"--dist-device={device}: {error}; "
                "change --dist-device, --dist-backend or --dist-world-size"
            ) from None
    fallback = None
    if accelerator is not None:
        try:
            return attempt(accelerator, may_share=False)
        except DeviceError as error:
            fallback = str(error)
    try:
        return replace(attempt(CPU, may_share=True), fallback=fallback)
    except DeviceError as error:
        causes = f"{fallback}, and {error}" if fallback else error
        raise DeviceError(f"{causes}; change --dist-backend or --dist-world-size") from None


def _one_of(names: Sequence[str]) -> str:
    return " or ".join(names) or "a build of torch with distributed support"


def _backend_names(backend: str | None) -> list[str]:
    return [part.rpartition(":")[2] for part in backend.split(",")] if backend else []


def _backend_for(backend: str, device_type: str) -> str:
    """The part of a string such as "cpu:gloo,cuda:nccl" that serves one device type."""
    for part in backend.split(","):
        served, _, name = part.rpartition(":")
        if served in ("", device_type):
            return name
    return backend


def _default_backend(device: Device, survey: Survey, available: Mapping[str, Any]) -> str:
    backend = device.backend or survey.default_backends.get(device.tensor_type, "default")
    return (
        "ccl" if backend == "xccl" and "ccl" in available and backend not in available else backend
    )


def _ipex_matches(survey: Survey) -> bool:
    # Importing an IPEX built for another torch ends the process, uncatchably.
    ipex = survey.ipex_version
    return ipex is not None and ipex.split(".")[:2] == survey.torch_version.split(".")[:2]


# With these, asking whether there is a device leaves the driver alone, and the process forkable.
FORK_SAFE_VARIABLES = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def default_variables(
    selection: Selection, local_rank: int, local_size: int, one_machine: bool
) -> dict[str, str]:
    """Environment for a rank, where the user has set nothing else."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"OMP_NUM_THREADS": "1"}
    local_only = {"GLOO_SOCKET_IFNAME": loopback}
    if selection.device.tensor_type == "cuda":
        # The RAS service listens on a fixed port, which worlds side by side would fight over.
        local_only |= {"NCCL_SOCKET_IFNAME": loopback, "NCCL_RAS_ENABLE": "0"}
    if selection.device.tensor_type == "xpu":
        # Without these oneCCL expects to have been started by MPI.
        variables |= {
            "CCL_PROCESS_LAUNCHER": "none",
            "CCL_ATL_TRANSPORT": "ofi",
            "CCL_LOCAL_RANK": str(local_rank),
            "CCL_LOCAL_SIZE": str(local_size),
        }
        local_only |= {"CCL_KVS_IFACE": loopback, "FI_TCP_IFACE": loopback}
    return variables | local_only if one_machine else variables


def visibility_mask(variable: str, indices: Sequence[int], environ: Mapping[str, str]) -> str:
    """The value that narrows a whole world to some of the devices that are visible now."""
    current = environ.get(variable, "").replace(" ", "")
    return ",".join(current.split(",")[index] if current else str(index) for index in indices)


def survey_machine(named: str | None) -> Survey:
    """Ask torch. This can initialise a driver, so it is meant for a throwaway process."""
    from importlib import metadata, util

    import torch
    import torch.distributed as dist

    try:
        ipex_version = metadata.version(_IPEX)
    except metadata.PackageNotFoundError:
        ipex_version = None
    if not dist.is_available():
        return Survey(str(torch.__version__), None, {}, {})
    device_type = None if named == "cpu" else built_in_accelerator()
    if named not in (None, "cpu") and hasattr(getattr(torch, named, None), "device_count"):
        device_type = named
    return Survey(
        str(torch.__version__),
        _describe(device_type) if device_type else None,
        {
            name: list(served)
            for name, served in dist.Backend.backend_capability.items()
            # The fake backend moves no data, so nothing would be tested.
            if name != "fake" and dist.is_backend_available(name)
        },
        dict(dist.Backend.default_device_backend_map),
        ipex_version,
        util.find_spec(_CCL_BINDINGS) is not None,
    )


def built_in_accelerator() -> str | None:
    """The accelerator type that torch was built or extended for. Touches no driver."""
    import torch

    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else None


def _describe(device_type: str) -> Device:
    import torch

    module = torch.get_device_module(device_type)
    count = module.device_count()
    if count == 0:
        return Device(device_type, 0)
    capabilities = set(CPU.capabilities) | {"shard_all_to_all"}
    if hasattr(module, "max_memory_allocated"):
        capabilities |= {"memory_stats", "pinned_memory"}
    if hasattr(module, "set_rng_state"):
        capabilities.add("sharded_rng")
    if not getattr(module, "is_bf16_supported", lambda: True)():
        capabilities.remove("bfloat16")
    if device_type == "xpu" and not module.get_device_properties(0).has_fp64:
        capabilities.remove("float64")
    rocm = device_type == "cuda" and torch.version.hip
    return Device(
        device_type,
        count,
        name=module.get_device_name(0) if hasattr(module, "get_device_name") else device_type,
        capabilities=frozenset(capabilities),
        visibility_variable=(
            "HIP_VISIBLE_DEVICES" if rocm else _VISIBILITY_VARIABLES.get(device_type)
        ),
        asynchronous=True,
    )
