"""Finding and copying the tensors in batches, outputs and models."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


def tensors_in(nest: object, path: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor or number in nested mappings, sequences and dataclasses, with its path."""
    if isinstance(nest, Tensor):
        yield path, nest
    elif isinstance(nest, (int, float)):
        is_int64 = isinstance(nest, int) and abs(nest) < 2**63
        yield path, torch.tensor(nest, dtype=None if is_int64 else torch.float64, device="cpu")
    else:
        for key, child in _children(nest):
            yield from tensors_in(child, f"{path}.{key}")


def _children(nest: Any) -> list[tuple[object, object]]:
    if isinstance(nest, Mapping):
        return list(nest.items())
    if isinstance(nest, (list, tuple)):
        return list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return [(field.name, getattr(nest, field.name)) for field in dataclasses.fields(nest)]
    return []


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
    # Layers written for parallelism often keep their group, which cannot be copied.
    for module in value.modules() if isinstance(value, nn.Module) else ():
        groups = (item for item in vars(module).values() if isinstance(item, ProcessGroup))
        memo.update((id(group), group) for group in groups)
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
