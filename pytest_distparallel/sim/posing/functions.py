"""The native functions under `torch.cuda` and `torch.xpu`. Most are `torch.accelerator`'s."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.sim.extension import DEVICE_NAME, extension

_FUNCTIONS = Patch(
    Where.POSING,
    "`torch._C._cuda_*` or `_xpu_*`, what the device's module binds of them, and `torch.version`",
    "`torch.cuda` or `torch.xpu` runs on the simulated device, and asks no driver",
)

# Invented, after an A100 and a Data Center GPU Max 1550.
_PROPERTIES: dict[str, dict[str, object]] = {
    "cuda": {
        "major": 8,
        "minor": 0,
        "multi_processor_count": 108,
        "max_threads_per_multi_processor": 2048,
        "max_threads_per_block": 1024,
        "regs_per_multiprocessor": 65536,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_multiprocessor": 164 << 10,
        "shared_memory_per_block_optin": 163 << 10,
        "clock_rate": 1_410_000,
        "memory_clock_rate": 1_593_000,
        "memory_bus_width": 5120,
        "L2_cache_size": 40 << 20,
        "warp_size": 32,
        "is_integrated": 0,
        "is_multi_gpu_board": 0,
        "gcnArchName": DEVICE_NAME,
        "xcc_count": None,
    },
    "xpu": {
        "type": "gpu",
        "vendor": "pytest-distparallel",
        "platform_name": DEVICE_NAME,
        "driver_version": "0",
        "version": "0",
        "device_id": 0x0BD5,
        "architecture": 0,
        "is_integrated_gpu": False,
        "gpu_eu_count": 512,
        "gpu_subslice_count": 64,
        "max_compute_units": 512,
        "max_work_group_size": 1024,
        "max_num_sub_groups": 64,
        "sub_group_sizes": [16, 32],
        "memory_clock_rate": 3200,
        "memory_bus_width": 4096,
        "local_mem_size": 128 << 10,
        "last_level_cache_size": 192 << 20,
        "has_fp16": True,
        "has_fp64": True,
        "has_atomic64": True,
        "has_bfloat16_conversions": True,
        "has_subgroup_2d_block_io": True,
        "has_subgroup_matrix_multiply_accumulate": True,
        # torch has given this both names.
        "has_subgroup_matrix_multiply_accumulate_tensor_float32": False,
        "has_subgroup_matrix_multiply_accumulate_tf32": False,
    },
}
_CUDA_VERSION, _XPU_VERSION = (13, 0), "20250301"

_native: Any = torch._C


def supply(device_type: str) -> None:
    module = getattr(torch, device_type)
    functions = _functions(device_type)
    for name, function in functions.items():
        _FUNCTIONS.set(_native, f"_{device_type}_{name}", function)
    _FUNCTIONS.set(_native, f"_has_{device_type}", True)
    bound_at_import = {
        "_exchange_device": functions["exchangeDevice"],
        "_maybe_exchange_device": functions["maybeExchangeDevice"],
        "_is_in_bad_fork": functions["isInBadFork"],
        "_get_device_properties": lambda index: _properties(device_type, index),
    }
    for name, function in bound_at_import.items():
        _FUNCTIONS.set(module, name, function)
    _FUNCTIONS.set(module.graphs, f"_{device_type}_isCurrentStreamCapturing", lambda: False)
    # These would ask a real driver. With -1 torch asks us.
    _FUNCTIONS.set(torch.cuda, "_device_count_nvml", lambda: -1)
    _FUNCTIONS.set(torch.xpu, "_device_count_zes", lambda: -1)
    # Its answer was the CPU.
    getattr(torch.get_device_module, "cache_clear", _nothing)()
    _supply_cuda() if device_type == "cuda" else _supply_xpu()


def _nothing(*_arguments: object) -> None:
    pass


def _functions(device_type: str) -> dict[str, Callable[..., Any]]:
    sim, module = extension(), getattr(torch, device_type)

    def init() -> None:
        sim.initialize()
        module.default_generators = tuple(map(sim.default_generator, range(sim.device_count())))

    def exchange_device(index: int) -> int:
        if index < 0:
            return -1
        previous: int = sim.current_device()
        _native._accelerator_setDeviceIndex(index)
        return previous

    def current_stream(index: int) -> tuple[int, int, int]:
        stream = _native._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def synchronize(index: int = -1) -> None:
        _native._accelerator_synchronizeDevice(index)

    return {
        "init": init,
        "isInBadFork": sim.is_in_bad_fork,
        "hasPrimaryContext": lambda index: sim.is_initialized(),
        "getDeviceCount": sim.device_count,
        "getDevice": sim.current_device,
        "setDevice": _native._accelerator_setDeviceIndex,
        "exchangeDevice": exchange_device,
        # Dynamo wants two functions.
        "maybeExchangeDevice": lambda index: exchange_device(index),
        "canDeviceAccessPeer": lambda one, other: one != other,
        "getArchFlags": _nothing,
        "getCurrentStream": current_stream,
        "getCurrentRawStream": lambda index: current_stream(index)[0],
        "getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "setStream": lambda **fields: _native._accelerator_setStream(torch.Stream(**fields)),
        "isCurrentStreamCapturing": lambda: False,
        "synchronize": synchronize,
        "sleep": _nothing,
        "get_sync_debug_mode": lambda: 0,
        "getAllocatorBackend": lambda: "native",
        "emptyCache": _native._accelerator_emptyCache,
        "clearCublasWorkspaces": _nothing,
        "ipc_collect": _nothing,
        "memoryStats": _native._accelerator_getDeviceStats,
        "resetPeakMemoryStats": _native._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": _native._accelerator_resetAccumulatedStats,
        "getMemoryInfo": _native._accelerator_getMemoryInfo,
        "getMemoryFraction": sim.memory_fraction,
        "setMemoryFraction": sim.set_memory_fraction,
    }


def _properties(device_type: str, index: int) -> SimpleNamespace:
    return SimpleNamespace(
        name=DEVICE_NAME,
        total_memory=_native._accelerator_getMemoryInfo(index)[1],
        uuid=uuid.UUID(int=index),
        pci_domain_id=0,
        pci_bus_id=index,
        pci_device_id=0,
        **_PROPERTIES[device_type],
    )


def _supply_xpu() -> None:
    _FUNCTIONS.set(torch.version, "xpu", _XPU_VERSION)
    if torch.backends.cuda.is_built():
        # As on a build for XPU, and a real GPU stays out of reach.
        _FUNCTIONS.set(_native, "_has_cuda", False)
        _FUNCTIONS.set(_native, "_cuda_getDeviceCount", lambda: 0)
        _FUNCTIONS.set(torch.cuda, "_is_compiled", lambda: False)
        _FUNCTIONS.set(_native, "_cuda_init", _no_cuda)


def _no_cuda() -> None:
    raise AssertionError("Torch not compiled with CUDA enabled: XPU is simulated in its place")


def _supply_cuda() -> None:
    major, minor = _CUDA_VERSION
    _FUNCTIONS.set(torch.version, "cuda", f"{major}.{minor}")
    _FUNCTIONS.set(_native, "_cuda_getCompiledVersion", lambda: 1000 * major + 10 * minor)
    _FUNCTIONS.set(_native, "_host_emptyCache", _nothing)
    # Dynamo's reset imports Inductor's code for CUDA graphs, which imports these.
    _FUNCTIONS.set(_native, "_cuda_CUDAAllocator_AllocatorState", type("AllocatorState", (), {}))
    _FUNCTIONS.set(_native, "_set_cached_tensors_enabled", _nothing)
    # Where Triton is installed, torch would put its own Triton kernels over some operators.
    _FUNCTIONS.set_item(os.environ, "TORCH_DISABLE_NATIVE_JIT", "1")
    # The module itself, inside the object that gives it properties.
    cudnn = vars(torch.backends.cudnn)["m"]
    _FUNCTIONS.set(_native, "_has_cudnn", False)
    _FUNCTIONS.set(cudnn, "_cudnn", None)
    # Both answer no, but with a warning that torch was built without them.
    _FUNCTIONS.set(cudnn, "is_acceptable", lambda tensor: False)
    _FUNCTIONS.set(torch.cuda.nccl, "is_available", lambda tensors: False)

    def succeed(*_arguments: object) -> int:
        return 0

    runtime = SimpleNamespace(
        cudaError=SimpleNamespace(success=0),
        cudaMemGetInfo=_native._accelerator_getMemoryInfo,
        **dict.fromkeys(("cudaProfilerStart", "cudaProfilerStop"), succeed),
        cudaHostRegister=lambda address, size, _flags: succeed(extension().pin(address, size)),
        cudaHostUnregister=lambda address: succeed(extension().unpin(address)),
    )
    _FUNCTIONS.set(torch.cuda, "_cudart", runtime)
    marks = ("rangePushA", "rangePop", "markA", "rangeStartA", "rangeEnd")
    _FUNCTIONS.set(torch.cuda.nvtx, "_nvtx", SimpleNamespace(**dict.fromkeys(marks, succeed)))
