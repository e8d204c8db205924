"""Finding and copying the tensors in batches, outputs and models."""

from __future__ import annotations

import dataclasses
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
    """Each tensor or number in nested mappings, sequences and dataclasses, with its path."""
    for place, leaf in _leaves(nest, path, None):
        if isinstance(leaf, (Tensor, int, float)):
            yield place, _as_tensor(leaf)


def enclosed_in(nest: object, path: str) -> Iterator[tuple[str, Tensor]]:
    """The results that `tensors_in` leaves: arrays, and what other objects hold."""
    plain = {place for place, _ in tensors_in(nest, path)}
    for place, leaf in _leaves(nest, path, set()):
        if place not in plain and _is_result(leaf):
            yield place, _as_tensor(leaf)


def differentiable_in(nest: object, path: str) -> Iterator[tuple[str, Tensor]]:
    leaves = _leaves(nest, path, set())
    return ((place, x) for place, x in leaves if isinstance(x, Tensor) and x.requires_grad)


def unreadable_in(nest: object, path: str) -> list[str]:
    """What may hold results that cannot be compared, as "path (type)"."""
    plain = {place for place, _ in _leaves(nest, path, None)}
    return [
        f"{place} ({type(leaf).__name__})"
        for place, leaf in _leaves(nest, path, set())
        if not (_is_result(leaf) or isinstance(leaf, (int, *NO_RESULTS)))
        and (place in plain or not isinstance(leaf, str))
    ]


def _leaves(nest: Any, path: str, opened: set[int] | None) -> Iterator[tuple[str, object]]:
    """Objects are opened, once each, only if given a set to keep count in."""
    children = _items(nest)
    if opened is not None and (attributes := _attributes(nest)) is not None:
        if children is None and id(nest) in opened:
            return
        children = children or {}
        children = children if id(nest) in opened else attributes | children
        opened.add(id(nest))
    if children is None:
        yield path, nest
    for key, child in (children or {}).items():
        yield from _leaves(child, f"{path}.{key}", opened)


def _items(nest: Any) -> dict[object, object] | None:
    if isinstance(nest, Mapping):
        return dict(nest)
    if isinstance(nest, Sequence) and not isinstance(nest, (str, bytes, range)):
        return dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def _attributes(nest: Any) -> dict[object, object] | None:
    if isinstance(nest, (Number, str, *NO_RESULTS)) or hasattr(type(nest), "__array__"):
        return None
    slots = (vars(base).items() for base in type(nest).__mro__ if "__slots__" in vars(base))
    names = [name for items in slots for name, slot in items if inspect.ismemberdescriptor(slot)]
    if not (names or hasattr(nest, "__dict__")):
        return None
    return {name: getattr(nest, name, None) for name in names} | getattr(nest, "__dict__", {})


def _is_result(leaf: object) -> bool:
    """An object's whole numbers and text are taken for its settings."""
    if isinstance(leaf, (Tensor, float)):
        return True
    return hasattr(type(leaf), "__array__") and numpy.asarray(leaf).dtype.kind in "biufc"


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, (int, float)):
        is_int64 = isinstance(leaf, int) and abs(leaf) < 2**63
        return torch.tensor(leaf, dtype=None if is_int64 else torch.float64, device="cpu")
    return torch.from_numpy(numpy.array(leaf))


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
