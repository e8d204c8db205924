"""Finding and copying the tensors in batches, outputs and models."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from enum import Enum
from logging import Logger
from numbers import Number
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from pytest_distparallel.internals.of_torch_models import CustomOpDef

T = TypeVar("T")
NO_RESULTS: tuple[type, ...] = (
    *(NoneType, type, Enum, FunctionType, MethodType, ModuleType, Logger),
    *(torch.dtype, torch.device, nn.Module, ProcessGroup, DeviceMesh),
)
"""Settings and machinery that results often refer to."""


def tensors_in(nest: object, path: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, array or number in nested containers and objects, as a tensor with its path."""
    for place, leaf in _leaves(nest, path, ()):
        if (tensor := _as_tensor(leaf)) is not None:
            yield place, tensor


def unreadable_in(nest: object, path: str) -> list[str]:
    """What `tensors_in` passes over although it may hold results, as "path (type)"."""
    return [
        f"{place} ({type(leaf).__name__})"
        for place, leaf in _leaves(nest, path, ())
        if not isinstance(leaf, NO_RESULTS) and _as_tensor(leaf) is None
    ]


def _leaves(nest: Any, path: str, outer: tuple[int, ...]) -> Iterator[tuple[str, object]]:
    if id(nest) in outer:
        return
    if (children := _children(nest)) is None:
        yield path, nest
    for key, child in children or ():
        yield from _leaves(child, f"{path}.{key}", (*outer, id(nest)))


def _children(nest: Any) -> list[tuple[object, object]] | None:
    if isinstance(nest, numpy.ndarray) and nest.dtype == object:
        return list(enumerate(nest.flat))
    if isinstance(nest, (Tensor, Number, str, bytes, range, *NO_RESULTS)) or _is_array(nest):
        return None
    if isinstance(nest, Mapping):
        return list(nest.items())
    if isinstance(nest, Sequence):
        return list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    slots = (vars(base).items() for base in type(nest).__mro__ if "__slots__" in vars(base))
    names = [name for items in slots for name, slot in items if inspect.ismemberdescriptor(slot)]
    if not (names or hasattr(nest, "__dict__")):
        return None
    attributes = {name: getattr(nest, name, None) for name in names} | getattr(nest, "__dict__", {})
    # An object's own text is its settings, not a result.
    return [(name, value) for name, value in attributes.items() if not isinstance(value, str)]


def _as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, NO_RESULTS) and not isinstance(leaf, int):
        return None
    if _is_array(leaf):
        array = numpy.asarray(leaf)
        return torch.from_numpy(array.copy()) if array.dtype.kind in "biufc" else None
    if isinstance(leaf, (int, float)):
        is_int64 = isinstance(leaf, int) and abs(leaf) < 2**63
        return torch.tensor(leaf, dtype=None if is_int64 else torch.float64, device="cpu")
    return None


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__")


def copy_with(value: T, convert: Callable[[Tensor], Tensor]) -> T:
    """A deep copy of any object, in which every tensor is a new leaf made by `convert`."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        copied = convert(tensor.detach())
        if isinstance(tensor, nn.Parameter):
            copied = nn.Parameter(copied, tensor.requires_grad)
        vars(copied).update(vars(tensor))
        return copied.requires_grad_(tensor.requires_grad)

    # A Parameter copies itself without asking the mode.
    parameters = value.parameters() if isinstance(value, nn.Module) else ()
    memo: dict[int, object] = {id(parameter): copy_tensor(parameter) for parameter in parameters}
    # Layers often keep their group or their kernel, which cannot be copied.
    for module in value.modules() if isinstance(value, nn.Module) else ():
        kept = (
            item for item in vars(module).values() if isinstance(item, ProcessGroup | CustomOpDef)
        )
        memo.update((id(item), item) for item in kept)
    with _CopyingTensors(copy_tensor):
        return deepcopy(value, memo)


class _CopyingTensors(TorchFunctionMode):
    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.copy_tensor = copy_tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self.copy_tensor(args[0])
        return func(*args, **(kwargs or {}))
