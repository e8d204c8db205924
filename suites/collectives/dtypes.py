"""The dtypes that the suite tries."""

from __future__ import annotations

import pytest
import torch

from pytest_distparallel import World

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
RARE = [torch.int16, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, *RARE]
# For tests that ask whether the backend has a freedom that NCCL lacks.
beyond_the_rules = pytest.mark.world(checks="default")
EACH_DTYPE = [pytest.param(d, marks=beyond_the_rules if d in RARE else ()) for d in DTYPES]

_CAPABILITY = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float64: "float64",
    torch.complex128: "float64",
}


def require(world: World, dtype: torch.dtype) -> None:
    __tracebackhide__ = True
    if dtype in _CAPABILITY:
        world.require(_CAPABILITY[dtype])


def available(world: World, dtype: torch.dtype) -> bool:
    return dtype not in _CAPABILITY or world.supports(_CAPABILITY[dtype])
