"""Which device and backend a run uses. The only file that knows vendors.

A group is bound with `device_id` for NCCL, and for a device that asks for it. Meshes then make
subgroups by splitting, which xccl cannot do. Under OFI, oneCCL does not use the direct path between
devices for batched transfers, which costs only speed.

What is known of xccl was read up to its 2.14 release. xccl2, of which torch 2.16 has only headers,
can split, has one queue for each group and refuses every tensor that is not plainly contiguous, so
xccl's known failures do not apply to it.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

CPU_WORLD_SIZE = 4
_DTYPES = frozenset({"bfloat16", "float16", "float64"})
_IPEX = "intel_extension_for_pytorch"
_CCL_BINDINGS = "oneccl_bindings_for_pytorch"
_VISIBILITY_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
# The variable that a driver reads if this one is not set.
_SECOND_CHOICES = {"HIP_VISIBLE_DEVICES": "CUDA_VISIBLE_DEVICES"}
# torch's builds for these always have them, so nobody expects them to be used for lack of a choice.
_WITHOUT_A_BACKEND = ("mps",)
_BACKEND_ENTRY_POINTS = "torch.distributed.backends"
# Where a thread spins while it waits for the device, by the start of the file's name.
DRIVER_LIBRARIES = {
    "cuda": ("libcuda.so", "libamdhip64.so", "libhsa-runtime64.so"),
    "xpu": ("libze_intel_gpu.so",),
}
# The names that stand for one of torch's two NCCL backends in every release.
_IS_REWRITTEN = {"nccl2": True, "nccl-lazy": True, "nccl-legacy": False}
# Hints for NCCL between ranks on one GPU, which talk over sockets and take turns on the device.
_NCCL_ON_A_SHARED_DEVICE = {
    "NCCL_NET": "Socket",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}
# The settings under `torch.backends` that a test can change, in the order to put them back.
BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    # Last, since setting the older flags above changes these too.
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
)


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
    # Whether it only stands in for hardware. Every report then says so.
    simulated: bool = False
    # A simulated device can be made to measure: how many there can be if a world needs more than
    # `count`, and the variables that give a process their number and each one's bytes of memory.
    max_count: int | None = None
    count_variable: str | None = None
    memory_variable: str | None = None
    # The rest describe `backend`. Whether it wants `device_id=`, and makes groups by splitting.
    binds_groups: bool = False
    # Whether a group's calls run one after another, so that a send holds up a later receive.
    runs_in_order: bool = False
    # It refuses two ranks on one device unless this variable differs between them.
    host_id_variable: str | None = None
    # Whether a receive takes only a send with the same tag.
    honours_tags: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "capabilities", frozenset(self.capabilities))

    @property
    def tensor_type(self) -> str:
        return self.torch_type or self.type

    def count_for(self, ranks: int) -> int | None:
        """How many a machine has, when it has this many ranks."""
        if not (self.count and self.max_count):
            return self.count
        return max(self.count, min(ranks, self.max_count))

    def as_detected(self, found: Device) -> Device:
        """This device, with what detection has found of its torch type."""
        return replace(
            self,
            count=found.count,
            capabilities=found.capabilities,
            asynchronous=found.asynchronous,
        )


CPU = Device("cpu", backend="gloo", name="CPU")
CPU_BACKEND_CLASS = "ProcessGroupGloo"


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
    # The backends that torch would load if they were named.
    unloaded_backends: Sequence[str] = ()
    # The device type that a new interpreter could use, and a fork of the pytest process could not.
    lost_in_forks: str | None = None

    def extensions(self) -> Iterator[tuple[str, str]]:
        """Each vendor's extension of torch that is installed, and what becomes of it."""
        if self.ipex_version is not None:
            release = ".".join(self.ipex_version.split(".")[:2])
            yield "IPEX", f"{self.ipex_version}, imported on XPU ranks beside torch {release}"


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
    torch_version: str = ""
    # Whether ranks that share devices are laid out as machines with one rank for each device.
    poses_as_machines: bool = False
    # Whether no fork of the pytest process can use the device.
    is_lost_in_forks: bool = False

    @property
    def device_backend(self) -> str:
        """The one backend that serves the device's tensors."""
        return _backend_for(self.backend, self.device.tensor_type)

    @property
    def binds_group_to_device(self) -> bool:
        # With a bound device, meshes make their groups by splitting, which XCCL cannot do.
        is_own = self.backend == self.device.backend
        return _is_nccl(self.backend) or (is_own and self.device.binds_groups)

    @property
    def runs_in_order(self) -> bool:
        is_own = self.device_backend == self.device.backend
        is_known = _is_nccl(self.device_backend) or self.device_backend in ("xccl", "xccl2")
        return is_known or (is_own and self.device.runs_in_order)

    @property
    def host_id_variable(self) -> str | None:
        # NCCL looks for duplicate GPUs only among ranks of one host (initTransportsRank).
        return "NCCL_HOSTID" if _is_nccl(self.device_backend) else self.device.host_id_variable

    @property
    def backends_with_tags(self) -> tuple[str, ...]:
        """Those that tell transfers apart by their tag. A test may make a group on any backend."""
        device = self.device
        if device.honours_tags and device.backend:
            return "gloo", _backend_for(device.backend, device.tensor_type)
        return ("gloo",)

    def follows_rewrite(self, environ: Mapping[str, str]) -> bool:
        """Whether NCCL means c10d/nccl2 here, as in torch's `_register_builtin_nccl_backend`."""
        if self.device_backend in _IS_REWRITTEN:
            return _IS_REWRITTEN[self.device_backend]
        release = tuple(map(int, re.findall(r"\d+", self.torch_version)[:2]))
        by_default = release >= (2, 15)
        # Only these have both backends.
        choice = environ.get("TORCH_DIST_USE_NCCL2") if release in ((2, 14), (2, 15)) else None
        return {"0": False, "1": True}.get(choice or "", by_default)

    def shares_devices(self, local_size: int) -> bool:
        """Whether a machine with this many ranks has more of them than devices."""
        count = self.device.count_for(local_size)
        return count is not None and local_size > count

    @property
    def capabilities(self) -> frozenset[str]:
        backend, found = self.device_backend, self.device.capabilities
        # XCCL got its recorder in torch 2.9.
        is_old_xccl = backend == "xccl" and self.torch_version.startswith("2.8.")
        records = (backend == "xccl" and not is_old_xccl) or _is_nccl(backend)
        if backend == "gloo" or (records and not self.device.simulated):
            found |= {"flight_recorder"}
        if backend == "gloo" and self.device.tensor_type != "cpu":
            found -= {"point_to_point", "shard_all_to_all"}
        return found


class DeviceError(Exception):
    """The device or backend that was asked for cannot be used."""


class _TooFewDevices(DeviceError):
    pass


def select(
    survey: Survey,
    device: str | None,
    backend: str | None,
    world_size: int | None,
    machine_ranks: int | None = None,
    share: bool = False,
) -> Selection:
    """Decide what to run on. `machine_ranks` is this machine's share of a larger world."""
    backends = dict(survey.backends)
    has_ipex = _ipex_matches(survey)
    if has_ipex and survey.has_ccl_bindings and "xccl" not in backends:
        backends["ccl"] = ["xpu"]
    for name in _backend_names(backend):
        if name not in backends:
            known = sorted({*backends, *survey.unloaded_backends})
            raise DeviceError(
                f"--dist-backend={backend}: torch {survey.torch_version} has no {name} backend "
                f"here; use {_one_of(known)}, name its device with --dist-device, "
                "or register it with --dist-import"
            )

    def attempt(candidate: Device, may_share: bool) -> Selection:
        chosen = backend or _default_backend(candidate, survey, backends)
        name = _backend_for(chosen, candidate.tensor_type)
        if candidate.count == 0:
            hidden = candidate.simulated and candidate.visibility_variable
            raise DeviceError(
                f"no {candidate.type} device is visible" + f", because of {hidden}" * bool(hidden)
            )
        if name not in backends or candidate.tensor_type not in backends[name]:
            raise DeviceError(f"no available {chosen} backend serves {candidate.type}")
        shared = share or (may_share and name == "gloo" and candidate.tensor_type != "cpu")
        size = world_size or max(candidate.count or CPU_WORLD_SIZE, CPU_WORLD_SIZE * share)
        needed = machine_ranks or size
        if (count := candidate.count_for(needed)) is not None and count < needed and not shared:
            raise _TooFewDevices(
                f"{needed} ranks need {needed} {candidate.type} devices, "
                f"and {count} {'is' if count == 1 else 'are'} visible"
            )
        # On CPU, IPEX does nothing until a test calls it, and it takes seconds to import.
        imports = (_IPEX,) if has_ipex and candidate.tensor_type == "xpu" else ()
        return Selection(
            replace(candidate, max_count=None) if share else candidate,
            chosen,
            size,
            cap=world_size or (None if share else candidate.max_count or candidate.count),
            exclusive=candidate.count is not None and not shared,
            rank_imports=(*imports, _CCL_BINDINGS) if name == "ccl" and imports else imports,
            torch_version=survey.torch_version,
            poses_as_machines=share,
            is_lost_in_forks=candidate.tensor_type == survey.lost_in_forks,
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
                + ", or pass --dist-share-devices"
                * isinstance(error, _TooFewDevices)
            ) from None
    fallback = None
    if accelerator is not None and _counts_as_accelerator(accelerator.tensor_type, backends):
        try:
            return attempt(accelerator, may_share=False)
        except DeviceError as error:
            fallback = str(error)
    try:
        return replace(attempt(CPU, may_share=True), fallback=fallback)
    except DeviceError as error:
        causes = f"{fallback}, and {error}" if fallback else error
        raise DeviceError(f"{causes}; change --dist-backend or --dist-world-size") from None


def as_found_in_a_process(device_type: str, backend: str, torch_version: str) -> Selection:
    """For a program that chooses for itself. Its later groups may use the device's own backend."""
    import torch.distributed as dist

    if backend == "undefined" or serves_only_the_host(backend, device_type):
        backend = dist.Backend.default_device_backend_map.get(device_type, backend)
    device = Device(device_type, asynchronous=device_type != "cpu")
    return Selection(device, backend, 1, None, False, torch_version=torch_version)


def serves_only_the_host(backend: str, device_type: str) -> bool:
    return _backend_for(backend, device_type).removeprefix("cpu:") == "gloo"


def _is_nccl(backend: str) -> bool:
    """torch has it under several names, such as nccl2 and nccl-lazy."""
    return backend.startswith("nccl")


def runs_on_host(backends: str, device_type: str) -> bool:
    """Whether the host's threads move a device's tensors, so that no synchronize waits for them."""
    return f"{device_type}:gloo" in backends.split(",")


def ignores_timeouts(backends: str, device_type: str) -> bool:
    """XCCL has no watchdog. Only a timeout that is given to `wait()` ends a wait."""
    return f"{device_type}:xccl" in backends.split(",")


def has_queues_for_pairs(
    backends: str, device_type: str, is_bound: bool, follows_rewrite: bool
) -> bool:
    """Whether a group gives each pair of ranks a communicator for their lone transfers."""
    backend = _backend_for(backends, device_type)
    if backend in ("nccl-lazy", "xccl"):
        return True
    has_one = backend.endswith("ccl2") or (follows_rewrite and backend in ("nccl", "simccl"))
    return not (is_bound or has_one)


def _counts_as_accelerator(device_type: str, backends: Mapping[str, Sequence[str]]) -> bool:
    is_served = any(device_type in backends[name] for name in backends.keys() - {"fake"})
    return is_served or device_type not in _WITHOUT_A_BACKEND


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
# The installed folders that hold the native libraries of torch's builds for GPUs.
VENDORS_PACKAGES = ("nvidia", "cusparselt", "cuda")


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
    if _is_nccl(selection.device_backend) and selection.shares_devices(local_size):
        variables |= _NCCL_ON_A_SHARED_DEVICE
    if selection.device.tensor_type == "xpu":
        # Without these oneCCL expects to have been started by MPI.
        variables |= {
            "CCL_PROCESS_LAUNCHER": "none",
            # What oneCCL picks anyway with no MPI launcher (env_parser.cpp), but with a warning.
            "CCL_ATL_TRANSPORT": "ofi",
            "CCL_LOCAL_RANK": str(local_rank),
            "CCL_LOCAL_SIZE": str(local_size),
        }
        local_only |= {"CCL_KVS_IFACE": loopback, "FI_TCP_IFACE": loopback}
    return variables | local_only if one_machine else variables


def visibility_mask(variable: str, indices: Sequence[int], environ: Mapping[str, str]) -> str:
    """The value that narrows a whole world to some of the devices that are visible now."""
    current = environ.get(variable) or environ.get(_SECOND_CHOICES.get(variable, variable), "")
    current = current.replace(" ", "")
    return ",".join(current.split(",")[index] if current else str(index) for index in indices)


def load_backends(backend: str | None) -> None:
    """From 2.14 on, torch registers a backend that has an entry point only as it is asked for."""
    import torch.distributed as dist

    for name in _backend_names(backend):
        try:
            dist.is_backend_available(name)
        except Exception as error:
            cause = error.__cause__ or error
            text = f"{type(cause).__name__}: {cause}".partition("\n")[0]
            raise DeviceError(f"torch cannot load the {name} backend: {text}") from None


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
    registered = dist.Backend.backend_capability
    return Survey(
        str(torch.__version__),
        _describe(device_type) if device_type else None,
        {
            name: list(served)
            for name, served in list(registered.items())
            # The fake backend moves no data, so nothing would be tested.
            if name != "fake" and dist.is_backend_available(name)
        },
        dict(dist.Backend.default_device_backend_map),
        ipex_version,
        util.find_spec(_CCL_BINDINGS) is not None,
        sorted({*metadata.entry_points(group=_BACKEND_ENTRY_POINTS).names} - {*registered, "fake"}),
    )


def built_in_accelerator() -> str | None:
    """The accelerator type that torch was built or extended for. Touches no driver."""
    import torch
    import torch.distributed as dist

    accelerator = torch.accelerator.current_accelerator()
    if accelerator and _counts_as_accelerator(accelerator.type, dist.Backend.backend_capability):
        return accelerator.type
    return None


def imports_may_start_a_driver() -> bool:
    """Whether a library that looks at the GPU as it loads could leave this process unforkable."""
    return built_in_accelerator() in DRIVER_LIBRARIES


def attention_kernels() -> Iterator[tuple[str, Callable[[], bool], Callable[[bool], None]]]:
    """Each kernel's name, and the functions that read and set whether torch may choose it."""
    import torch

    # They hold for every device, the CPU too.
    flags = torch.backends.cuda
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        yield name, getattr(flags, f"{name}_sdp_enabled"), getattr(flags, f"enable_{name}_sdp")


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
