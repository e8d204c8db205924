"""Takes a value apart into named leaves that can be compared between processes."""

from __future__ import annotations

import datetime
import inspect
import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass
from enum import Enum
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
    return _name(value) if inspect.isclass(value) or inspect.ismodule(value) else None


def _name(value: Any) -> str:
    name = getattr(value, "__qualname__", value.__name__)
    return ".".join(filter(None, (getattr(value, "__module__", None), name)))


def _open(value: Any, path: str) -> tuple[str, Mapping[str, object]]:
    """What kind of container it is, and its children by the step that leads to each."""
    kind = f"an object of class {type(value).__name__}"
    if isinstance(value, nn.Module):
        state = value.state_dict() | dict(value.named_buffers())
        # DDP and optimizers pair parameters by their place.
        state["named_parameters()"] = " ".join(dict(value.named_parameters()))
        return "a module", {f".{name}": child for name, child in state.items()}
    if isinstance(value, torch.optim.Optimizer):
        return kind, {".state": value.state_dict()["state"], ".param_groups": value.param_groups}
    if isinstance(value, torch.Generator):
        return kind, {".get_state()": value.get_state()}
    if isinstance(value, Mapping):
        return "a mapping", {f"[{_key(key, path)}]": child for key, child in value.items()}
    if isinstance(value, Set):
        return "a set", {f"{{{key}}}": "present" for key in sorted(_key(k, path) for k in value)}
    if type(value) is numpy.ndarray:
        is_numeric = value.dtype.kind in "biufc"
        return kind, {"[...]": torch.from_numpy(value.copy()) if is_numeric else value.tolist()}
    if callable(getattr(value, "state_dict", None)):
        return kind, {".state_dict()": value.state_dict()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind, {f".{name}": getattr(value, name) for name in value._fields}
    if isinstance(value, Sequence | ValuesView) or inspect.isgenerator(value):
        items = {f"[{index}]": item for index, item in enumerate(value)}
        return f"a sequence of {count(len(items), 'item')}", items
    if inspect.isroutine(value):
        return _name(value), _bound_in(value)
    return kind, _state_of(value, f"{path} is {kind}")


def _bound_in(function: Any) -> dict[str, object]:
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    # Lambdas all have one name.
    line = function.__code__.co_firstlineno if hasattr(function, "__code__") else None
    others = {f".{name}": getattr(function, name, None) for name in ("__self__", "__defaults__")}
    return others | {".__closure__": cells, ".__code__.co_firstlineno": line}


def _state_of(value: object, subject: str) -> dict[str, object]:
    """All that a copy would be made from. Attributes alone miss slots, and state kept in C."""
    try:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:
        raise TypeError(f"{subject}, which cannot be compared: pass its values") from None
    if isinstance(reduced, str):
        return {".__name__": reduced}
    _, arguments, *rest = reduced
    state = rest.pop(0) if rest else None
    if isinstance(state, dict) and all(isinstance(name, str) for name in state):
        named = {f".{name}": child for name, child in state.items()}
    else:
        named = {".__getstate__()": state}
    return named | {".__reduce__()": [arguments, *rest]}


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
