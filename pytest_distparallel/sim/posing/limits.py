"""Refuses, by name, what would otherwise fail obscurely, crash or reach for a real GPU."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from pytest_distparallel.compat import private_python
from pytest_distparallel.compat.interception import once_imported
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.sim.refusals import MissingName, refuse, refusing

_LIMITS = Patch(
    Where.POSING,
    "The rest of `torch._C` for the device, its graphs, sensors, memory pools and symmetric "
    "memory, sharing its storages, torch's extension builder, and Triton's driver",
    "What is not modelled is refused by name, and no real GPU is reached",
)

_CLASSES = {
    "cuda": {"CUDAGraph": "CUDA graphs", "MemPool": "memory pools"},
    "xpu": {"XPUGraph": "XPU graphs", "MemPool": "memory pools"},
}
_OF_CUDA = ("_cuda_", "_nccl_", "_gds_", "_scatter_out", "_gather_out", "_broadcast_out")
_PREFIXES = {"cuda": (*_OF_CUDA, "_graph_pool_handle"), "xpu": ("_xpu_",)}
_OF_FLIGHT_RECORDERS = ("_dump_nccl_", "_dump_xccl_", "_reset_fr_recording_")
_GPU_SOURCES = (".cu", ".cuh", ".sycl")
_SHARING = "sharing tensors between processes"
_FIELDS_OF_A_SHARED_STORAGE = 8


def refuse_the_rest(device_type: str) -> None:
    module = getattr(torch, device_type)

    _refuse_functions(torch._C, _PREFIXES[device_type])
    c10d = torch._C._distributed_c10d
    _refuse_functions(c10d, _OF_FLIGHT_RECORDERS)
    for name in ("empty_strided_p2p", "rendezvous"):
        _LIMITS.set(c10d._SymmetricMemory, name, staticmethod(refusing("symmetric memory")))
    for name, what in _CLASSES[device_type].items():
        _LIMITS.set(getattr(module, name), "__new__", refusing(what))
    no_graphs = refusing(f"{device_type.upper()} graphs")
    _LIMITS.set(module, "graph_pool_handle", no_graphs)
    _LIMITS.set(torch.accelerator.Graph, "__new__", no_graphs)
    # Megatron-LM looks for this method before it uses the generators' shared state.
    _LIMITS.set(
        getattr(module, f"{device_type.upper()}Graph"), "register_generator_state", no_graphs
    )
    _LIMITS.set(torch.cuda, "_get_pynvml_handler", refusing("NVML's sensors"))
    _LIMITS.set(torch.xpu, "_import_pyzes", refusing("Level Zero's sensors"))
    _LIMITS.set(torch.UntypedStorage, "_share_cuda_", _refuse_to_share)
    once_imported("torch.utils.cpp_extension", _refuse_to_compile)
    once_imported("triton", _refuse_to_launch)
    # So that torch's own code does without Triton, as it does where that is not installed.
    _LIMITS.set_item(os.environ, "TORCHINDUCTOR_TRITON_DISABLE_DEVICE_DETECTION", "1")


def _refuse_functions(module: ModuleType, prefixes: tuple[str, ...]) -> None:
    def missing(name: str) -> NoReturn:
        __tracebackhide__ = True
        if name.startswith(prefixes) and (module is not torch._C or _is_in_a_gpu_build(name)):
            refuse(f"{module.__name__}.{name}", MissingName)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    _LIMITS.set(module, "__getattr__", missing)
    # A build for CUDA has them.
    for name, value in list(vars(module).items()):
        if name.startswith(prefixes) and inspect.isbuiltin(value):
            _LIMITS.set(module, name, refusing(f"{module.__name__}.{name}"))


@functools.cache
def _is_in_a_gpu_build(name: str) -> bool:
    """A name that no build has is the caller's mistake. The stubs are the same in every build."""
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    return stubs.exists() and f"def {name}(" in stubs.read_text("utf-8")


class _RefusedOnArrival:
    def __reduce__(self) -> tuple[object, ...]:
        return refuse, (_SHARING,)


def _refuse_to_share(_storage: object) -> tuple[object, ...]:
    __tracebackhide__ = True
    if not private_python.feeds_a_queue():
        refuse(_SHARING)
    # The queue would drop the item, and its reader would wait for ever.
    return (_RefusedOnArrival(),) * _FIELDS_OF_A_SHARED_STORAGE


def _refuse_to_compile(builder: Any) -> None:
    compile_and_load = builder._jit_compile

    @functools.wraps(compile_and_load)
    def checked(name: str, sources: Any, *rest: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        files = [sources] if isinstance(sources, str) else sources
        given = inspect.signature(compile_and_load).bind(name, sources, *rest, **keywords).arguments
        asks = given.get("with_cuda") or given.get("with_sycl")
        if asks or any(os.fspath(file).endswith(_GPU_SOURCES) for file in files):
            refuse(f"compiled GPU kernels, such as those of the extension {name}")
        return compile_and_load(name, sources, *rest, **keywords)

    _LIMITS.set(builder, "_jit_compile", checked)


def _refuse_to_launch(_triton: Any) -> None:
    """Its interpreter, which TRITON_INTERPRET=1 turns on, needs neither of these."""

    def run(kernel: Any, *_arguments: object, **_keywords: object) -> NoReturn:
        __tracebackhide__ = True
        refuse(f"Triton kernels, such as {kernel.__name__}")

    _LIMITS.set(importlib.import_module("triton.runtime.jit").JITFunction, "run", run)
    drivers = importlib.import_module("triton.runtime.driver")
    _LIMITS.set(drivers, "_create_driver", refusing("Triton kernels"))
