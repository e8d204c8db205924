"""Takes a value apart into named leaves that can be compared between processes."""

from __future__ import annotations

import inspect
import itertools
import pickle
from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pytest_distparallel.compat import private_models
from pytest_distparallel.tools.nests import attributes_of, full_name, items_of, plain_text
from pytest_distparallel.tools.walking import Node, walk
from pytest_distparallel.wording import count

ORDER = ".keys()"
"""Ends the path of an ordered mapping's order."""
_ORDERED_VIEWS: tuple[type, ...] = type(OrderedDict().keys()), type(OrderedDict().items())
_LONGEST = 1_000_000


class Role(Enum):
    OUTLINE = auto()
    """A container, a key, None or an empty tensor: it may differ, but agreeing proves nothing."""
    PLAIN = auto()
    TENSOR = auto()
    PARAMETER = auto()


@dataclass(frozen=True)
class Leaf:
    # All of a plain value; of a tensor, all but its values.
    text: str
    role: Role = Role.OUTLINE
    values: Tensor | None = None
    # Of a sharded tensor: which shard this is. Only ranks with the same one must have equal values.
    shard: tuple[int, ...] = ()


def leaves_of(value: Any, path: str) -> Iterator[tuple[str, Leaf]]:
    """A container is a leaf too. Raises TypeError for what cannot be compared."""
    return ((node.path, _leaf(node)) for node in walk(value, path, _open))


def _leaf(node: Node) -> Leaf:
    value = node.value
    if node.is_cycle:
        return Leaf("a reference to what holds it")
    if isinstance(value, Leaf):
        return value
    if isinstance(value, Tensor):
        return _tensor_leaf(value, node.path)
    if (text := plain_text(value)) is not None:
        # A lone None is an answer. Nested, it is mostly a gradient that was never computed.
        return Leaf(text, Role.OUTLINE if value is None and node.path != "value" else Role.PLAIN)
    if isinstance(value, nn.Module):
        return Leaf("a module")
    if _is_series(value):
        items = [path for path in node.children or () if path.endswith("]")]
        return Leaf(f"a sequence of {count(len(items), 'item')}")
    if isinstance(value, Mapping | ItemsView):
        return Leaf("a mapping")
    if isinstance(value, Set):
        return Leaf("a set")
    if inspect.isroutine(value):
        return Leaf(full_name(value), Role.PLAIN)
    return Leaf(f"an object of class {type(value).__name__}")


def _is_series(value: Any) -> bool:
    if isinstance(value, Iterator):
        # Those of other modules, such as a data loader's, have a state that must not be used up.
        is_plain = type(value).__module__ in ("builtins", "itertools")
        return is_plain and not isinstance(value, itertools.count | itertools.cycle)
    if isinstance(value, ItemsView) and len(dict(value)) < len(value):
        return True
    is_listed = isinstance(value, (Sequence, ValuesView, *_ORDERED_VIEWS))
    return is_listed and not hasattr(value, "_fields")


def _spare(value: Any) -> Any:
    """A copy of a built-in iterator, so that whoever holds it finds it where it was."""
    is_built_in = isinstance(value, Iterator) and type(value).__module__ == "builtins"
    if not is_built_in or inspect.isgenerator(value):
        return value
    make, arguments, *state = value.__reduce__()
    spare = make(*map(_spare, arguments))
    if state:
        spare.__setstate__(*state)
    return spare


def _items_in(series: Iterable[Any], path: str) -> list[Any]:
    limit = _LONGEST if isinstance(series, Iterator) else None
    items = list(itertools.islice(_spare(series), limit))
    if len(items) == limit:
        raise TypeError(f"{path} is an iterator that may have no end: pass a list of its items")
    # Rows with a name or a number of their own are a mapping in another shape.
    keys = [row[0] for row in items if type(row) in (tuple, list) and len(row) > 1]
    if all(type(key) in (str, int) for key in keys) and len(set(keys)) == len(items):
        return [(Leaf(repr(key)), *rest) for key, *rest in items]
    return items


def _open(value: Any, path: str) -> dict[str, object] | None:
    if isinstance(value, Tensor | Leaf) or plain_text(value) is not None:
        return None
    return {path + step: child for step, child in _children(value, path).items()}


def _children(value: Any, path: str) -> Mapping[str, object]:
    """By the step that leads to each."""
    if isinstance(value, nn.Module):
        return _dotted(_state_of_module(value) | _settings_of_module(value))
    if isinstance(value, torch.optim.Optimizer):
        return {".state": value.state_dict()["state"], ".param_groups": value.param_groups}
    if isinstance(value, torch.Generator):
        return {".get_state()": value.get_state()}
    if isinstance(value, ItemsView) and not _is_series(value):
        value = dict(value)
    if isinstance(value, Mapping):
        items = {_key(key, path): child for key, child in value.items()}
        order = {ORDER: Leaf(", ".join(items))} if isinstance(value, OrderedDict) else {}
        return {f"[{k}]": v for k, v in items.items()} | _dotted(attributes_of(value)) | order
    if isinstance(value, Set) and not _is_series(value):
        return {f"{{{key}}}": "present" for key in sorted(_key(k, path) for k in value)}
    if type(value) is numpy.ndarray:
        is_numeric = value.dtype.kind in "biufc"
        return {"[...]": torch.from_numpy(value.copy()) if is_numeric else value.tolist()}
    if callable(getattr(value, "state_dict", None)):
        return {".state_dict()": value.state_dict()}
    if _is_series(value):
        items = {f"[{i}]": item for i, item in enumerate(_items_in(value, path))}
        return items | _dotted(attributes_of(value))
    if isinstance(value, tuple):
        return _dotted(items_of(value))
    return _bound_in(value) if inspect.isroutine(value) else _pickled_state(value, path)


def _dotted(named: Mapping[str, object] | None) -> dict[str, object]:
    return {f".{name}": child for name, child in (named or {}).items()}


def _state_of_module(model: nn.Module) -> dict[str, object]:
    """Its parameters, its buffers, and the tensors that it keeps without registering them."""
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    state: dict[str, object] = {}
    for flat in private_models.flat_shards(model):
        shard, role = (flat.ranks.index(dist.get_rank()),), Role.PARAMETER
        text = f"{_describe(flat.value.dtype, flat.shape)}, flattened by FSDP"
        own = Leaf(text, role, flat.value, shard)
        state[paths[flat.module] + flat.name] = own if flat.summoned is None else flat.summoned
    if state:
        state |= {n: p for n, p in model.named_parameters() if not private_models.is_flattened(p)}
    else:
        state |= model.state_dict(keep_vars=True)
    state |= model.named_buffers()
    registered = {id(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}
    for module, prefix in paths.items():
        for name, attribute in vars(module).items():
            for path, tensor, *_ in walk(attribute, prefix + name, _open_builtin):
                # FSDP1 leaves views of its flat parameters about, mostly of freed memory.
                if isinstance(tensor, Tensor) and not (
                    id(tensor) in registered or private_models.is_flattened(tensor)
                ):
                    state.setdefault(path, tensor)
    return state


def _open_builtin(value: object, path: str) -> dict[str, object] | None:
    """Other objects on a module are machinery, which differs from rank to rank."""
    items = items_of(value) if isinstance(value, list | tuple | dict) else None
    return items and {f"{path}[{plain_text(key)}]": child for key, child in items.items()}


def _settings_of_module(model: nn.Module) -> dict[str, object]:
    """What decides its behaviour beside tensors. Other attributes may well hold the rank."""
    settings: dict[str, object] = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        for name in ("__class__", "training", *getattr(type(module), "__constants__", ())):
            settings[f"{path}.{name}" if path else name] = getattr(module, name, None)
    parameters = dict(model.named_parameters())
    settings |= {f"{name}.requires_grad": p.requires_grad for name, p in parameters.items()}
    # DDP and optimizers pair parameters by their place, and a Sequential calls layers by theirs.
    orders = {"named_parameters()": parameters, "named_modules()": modules}
    return settings | {name: " ".join(order).strip() for name, order in orders.items()}


def _bound_in(function: Any) -> dict[str, object]:
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    # Lambdas all have one name.
    line = function.__code__.co_firstlineno if hasattr(function, "__code__") else None
    others = {f".{name}": getattr(function, name, None) for name in ("__self__", "__defaults__")}
    return others | {".__closure__": cells, ".__code__.co_firstlineno": line}


def _pickled_state(value: object, path: str) -> dict[str, object]:
    """All that a copy would be made from. Attributes alone miss state that is kept in C."""
    try:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:
        raise TypeError(
            f"{path} is an object of class {type(value).__name__}, which cannot be compared: "
            "pass its values"
        ) from None
    if isinstance(reduced, str):
        return {".__name__": reduced}
    _, arguments, *rest = reduced
    state = rest.pop(0) if rest else None
    is_named = isinstance(state, dict) and all(isinstance(name, str) for name in state)
    named = _dotted(state) if is_named else {".__getstate__()": state}
    return named | {".__reduce__()": [arguments, *rest]}


def _key(key: object, path: str) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(_key(part, path) for part in key)})"
    if (text := plain_text(key)) is None:
        raise TypeError(
            f"{path} has a key of class {type(key).__name__}, which means nothing on another rank"
        )
    return text


def _describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _tensor_leaf(tensor: Tensor, path: str) -> Leaf:
    text, shard = _describe(tensor.dtype, tensor.shape), []
    role = Role.PARAMETER if isinstance(tensor, nn.Parameter) else Role.TENSOR
    if isinstance(tensor, DTensor):
        text += (
            f" placed as {list(tensor.placements)} on a mesh of {list(tensor.device_mesh.shape)}"
        )
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        shard = [index for index, placement in places if not placement.is_replicate()]
        # Ranks outside its mesh hold nothing.
        shard += [-1] * (tensor.device_mesh.get_coordinate() is None)
    leaf = Leaf(text, role if tensor.numel() else Role.OUTLINE, shard=tuple(shard))
    tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    if tensor.is_meta:
        raise TypeError(f"{path} is a meta tensor, which has no values")
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return replace(leaf, values=values)
