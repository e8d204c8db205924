"""Finding and copying the tensors and other results in batches, outputs and models."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from logging import Logger
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from pytest_distparallel.compat.private_models import CustomOpDef
from pytest_distparallel.parity.names import INPUT, OUTPUT
from pytest_distparallel.tools.nests import attributes_of, items_of, plain_text
from pytest_distparallel.tools.walking import walk

T = TypeVar("T")
NO_RESULTS: tuple[type, ...] = (
    *(NoneType, type, BuiltinFunctionType, FunctionType, MethodType, ModuleType, Logger),
    *(torch.dtype, torch.device, nn.Module, ProcessGroup, DeviceMesh),
)
"""Machinery that results often refer to."""


def results_in(nest: object, path: str, *, in_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. Without `in_objects`, only containers and dataclasses are opened."""
    opened: dict[int, object] = {}

    def open_(value: object, place: str) -> dict[str, object] | None:
        if isinstance(value, NO_RESULTS) or _is_array(value) or text_of(value) is not None:
            return None
        children = items_of(value)
        if in_objects and (attributes := attributes_of(value)) is not None:
            # Objects that all refer to one another have more paths than could be walked.
            children = ({} if id(value) in opened else attributes) | (children or {})
            opened[id(value)] = value
        return None if children is None else {f"{place}.{k}": v for k, v in children.items()}

    for place, value, children, _ in walk(nest, path, open_):
        if children is None and not isinstance(value, NO_RESULTS):
            yield place, value


def tensors_in(nest: object, path: str, *, in_objects: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Numbers and arrays too."""
    for place, leaf in results_in(nest, path, in_objects=in_objects):
        if (tensor := as_tensor(leaf)) is not None:
            yield place, tensor


def texts_in(nest: object, path: str) -> dict[str, str | None]:
    """What `tensors_in` leaves, with None for what cannot be read."""
    leaves = results_in(nest, path)
    return {place: text_of(leaf) for place, leaf in leaves if as_tensor(leaf) is None}


def inputs_in(batch: object) -> Iterator[tuple[str, Tensor]]:
    return ((place, x) for place, x in results_in(batch, "batch") if isinstance(x, Tensor))


def as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, int | float | complex) or _is_array(leaf):
        array = numpy.array(leaf)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    return None


def text_of(leaf: Any) -> str | None:
    if isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "SU":
        return repr(leaf.tolist())
    if isinstance(leaf, Set) and all(texts := [plain_text(member) or "" for member in leaf]):
        return f"{{{', '.join(sorted(texts))}}}"
    return plain_text(leaf)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__")


def copy_with(
    value: T, convert: Callable[[Tensor], Tensor], given: Mapping[int, Tensor] | None = None
) -> T:
    """A deep copy of any object, in which every tensor is a new leaf made by `convert`.

    `given` has other values for some of the tensors, by their ids.
    """

    def copy_tensor(tensor: Tensor) -> Tensor:
        copied = convert((given or {}).get(id(tensor), tensor).detach())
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


Record = tuple[str, str, Tensor]
"""A module's name, a path such as "output.0", and a copy of the tensor there."""


@contextmanager
def recording(
    modules: Mapping[str, nn.Module], inputs_of: Collection[str]
) -> Iterator[list[Record]]:
    """Every floating-point output, and the floating-point arguments of the modules `inputs_of`."""
    records: list[Record] = []

    def hook(name: str, module: nn.Module, args: Any, kwargs: Any, output: object) -> None:
        # An object beside tensors is a cache, which holds other calls' results too.
        found = list(tensors_in(output, OUTPUT, in_objects=False))
        found = found or list(tensors_in(output, OUTPUT))
        if name in inputs_of:
            given = [*enumerate(args), *kwargs.items()]
            found += [(f"{INPUT}.{key}", x) for key, x in given if isinstance(x, Tensor)]
        records.extend((name, p, t.detach().clone()) for p, t in found if t.is_floating_point())

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield records
