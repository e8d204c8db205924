"""Has the simulated device be torch's own `cuda` or `xpu`.

The Python of `torch.cuda` and `torch.xpu` runs as it is. These files supply what lies under it,
which torch compiles only into its builds for a GPU.
"""

from __future__ import annotations

import ctypes

import torch

from pytest_distparallel.compat import name_check
from pytest_distparallel.sim.building import Unavailable
from pytest_distparallel.sim.extension import extension
from pytest_distparallel.sim.posing import backends, functions, limits, streams, tensors

_CPU_BUILD = (
    "pip install --force-reinstall torch=={} --index-url https://download.pytorch.org/whl/cpu"
)


def check(device_type: str) -> None:
    built_for = torch._C._accelerator_getAccelerator()
    if problem := built_for and _conflict(built_for.type, device_type):
        command = _CPU_BUILD.format(torch.__version__.partition("+")[0])
        raise Unavailable(f"{problem}; install torch's CPU build: {command}")
    if torch.cuda.is_initialized():
        raise Unavailable("a plugin has already used the real GPU; leave that plugin out")
    name_check.require(name_check.POSING, Unavailable)


def _conflict(built_for: str, device_type: str) -> str | None:
    if built_for != "cuda" or torch.version.hip:
        return f"this torch is built for {'ROCm' if torch.version.hip else built_for}"
    # Parts of this build call CUDA directly. With no driver, one that we have missed raises.
    if device_type == "cuda" and _has_driver():
        return "this torch is built for CUDA, and could reach the real GPU through its driver"
    return None


def _has_driver() -> bool:
    """Loading it, as CUDA's runtime would, starts nothing."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def register(device_type: str) -> None:
    extension().register_device(device_type)
    extension().complete_c10d()
    limits.refuse_the_rest(device_type)
    functions.supply(device_type)
    streams.supply(device_type)
    tensors.supply(device_type)
    backends.supply(device_type)
