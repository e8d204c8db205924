"""Takes a value apart into named leaves that can be compared between processes."""

from __future__ import annotations

import dataclasses
import datetime
import inspect
import uuid
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from numbers import Number
from pathlib import PurePath
from types import NoneType
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pytest_distparallel.wording import count

# Their repr says all, and says it alike in every process.
_PLAIN = (
    *(NoneType, Number, str, bytes, bytearray, range, slice, Enum, PurePath, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, torch.dtype, torch.device, numpy.dtype),
)


@dataclass(frozen=True)
class Leaf:
    # All of a plain value; of a tensor, all but its values.
    text: str
    values: Tensor | None = None
    # Of a DTensor: which shard this is. Only ranks that hold the same one must have equal values.
    shard: tuple[int, ...] = ()


def leaves_of(value: Any, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Leaf]]:
    """A container is a leaf too. Raises TypeError for what cannot be compared."""
    if id(value) in within:
        yield path, Leaf("a reference to what holds it")
    elif isinstance(value, Tensor):
        yield path, _tensor_leaf(value, path)
    elif (text := _plain_text(value)) is not None:
        yield path, Leaf(text)
    else:
        kind, children = _open(value, path)
        for step, child in children.items():
            yield from leaves_of(child, path + step, (*within, id(value)))
        yield path, Leaf(kind)


def _plain_text(value: object) -> str | None:
    if isinstance(value, numpy.generic) and not isinstance(item := value.item(), numpy.generic):
        value = item
    if type(value) in (float, complex):
        return repr(value + 0)  # type: ignore[operator]  # Makes -0.0 equal to 0.0.
    if isinstance(value, _PLAIN):
        return repr(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    return None


def _open(value: Any, path: str) -> tuple[str, Mapping[str, object]]:
    """What kind of container it is, and its children by the step that leads to each."""
    kind = f"an object of class {type(value).__name__}"
    if isinstance(value, nn.Module):
        # Not its state_dict, for which a wrapper may communicate.
        named = chain(value.named_parameters(), value.named_buffers())
        return "a module", {f".{name}": tensor for name, tensor in named}
    if isinstance(value, torch.optim.Optimizer):
        return kind, {".state": value.state_dict()["state"], ".param_groups": value.param_groups}
    if isinstance(value, torch.Generator):
        return kind, {".get_state()": value.get_state()}
    if isinstance(value, Mapping):
        return "a mapping", {f"[{_key(key, path)}]": child for key, child in value.items()}
    if isinstance(value, Set):
        return "a set", {f"{{{key}}}": "present" for key in sorted(_key(k, path) for k in value)}
    if hasattr(type(value), "__array__"):
        array = numpy.asarray(value)
        is_numeric = array.dtype.kind in "biufc"
        return kind, {"[...]": torch.from_numpy(array.copy()) if is_numeric else array.tolist()}
    if callable(getattr(value, "state_dict", None)):
        return kind, {".state_dict()": value.state_dict()}
    if dataclasses.is_dataclass(value):
        return kind, {f".{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind, {f".{name}": getattr(value, name) for name in value._fields}
    if isinstance(value, Collection) or inspect.isgenerator(value):
        items = {f"[{index}]": item for index, item in enumerate(value)}
        return f"a sequence of {count(len(items), 'item')}", items
    # With no attributes to see, any two would seem the same.
    if getattr(value, "__dict__", None) and not inspect.ismodule(value):
        return kind, {f".{name}": child for name, child in vars(value).items()}
    raise TypeError(f"{path} is {kind}, which cannot be compared: pass its tensors or plain values")


def _key(key: object, path: str) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(_key(part, path) for part in key)})"
    if (text := _plain_text(key)) is None:
        raise TypeError(
            f"{path} has a key of class {type(key).__name__}, which means nothing on another rank"
        )
    return text


def _tensor_leaf(tensor: Tensor, path: str) -> Leaf:
    text, shard = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}", []
    if isinstance(tensor, DTensor):
        text += (
            f" placed as {list(tensor.placements)} on a mesh of {list(tensor.device_mesh.shape)}"
        )
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        shard = [index for index, placement in places if not placement.is_replicate()]
        # Ranks outside its mesh hold nothing.
        shard += [-1] * (tensor.device_mesh.get_coordinate() is None)
        tensor = tensor.to_local()
    if tensor.is_meta:
        raise TypeError(f"{path} is a meta tensor, which has no values")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return Leaf(text, tensor, tuple(shard))
