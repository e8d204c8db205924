"""Which tensors a call reads and fills, and what it sends to whom."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_distparallel.comms.operators import Operator
from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.protocol.calls import Parcel

# The calls whose inputs are not their outputs.
WITH_TWO_BUFFERS = ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")
_WITH_A_LIST = ("all_gather", "reduce_scatter")


@dataclass(frozen=True)
class Buffers:
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    # Those of an all-gather or a reduce-scatter that are given as a list, with one for each rank.
    listed: Sequence[torch.Tensor] = ()
    # For a call that gathers here: this rank's place among the parts of each output.
    place: int | None = None

    def in_own_place(self) -> Iterator[torch.Tensor]:
        """The inputs that already lie where they are to be gathered, and so keep their values."""
        if self.place is None:
            return
        is_flat = len(self.inputs) == len(self.outputs)
        outputs = self.outputs if is_flat else self.outputs[self.place :][:1]
        for own, output in zip(self.inputs, outputs, strict=False):
            if own.data_ptr() == output.data_ptr() + is_flat * self.place * _nbytes(own):
                yield own

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self.inputs or self.outputs))


def buffers_of(operator: Operator, arguments: Mapping[str, Any], rank: int) -> Buffers:
    """`rank` is within the group."""

    def tensors(names: Sequence[str]) -> list[torch.Tensor]:
        return list(tensors_in([arguments[name] for name in names]))

    is_root = arguments.get("root_rank") == rank
    kind, in_place = operator.kind, tensors(operator.in_place)
    if kind in ("barrier", "monitored_barrier"):
        return Buffers([], [])
    inputs, outputs = tensors(operator.inputs), tensors(operator.outputs)
    # Of an operator that we know only by its schema, a root may well be the one that sends.
    if kind != "send" and not (is_root and kind != "reduce"):
        outputs += in_place
    if kind != "recv" and (is_root or kind != "broadcast"):
        inputs += in_place
    lists = [name for name in (*operator.inputs, *operator.outputs) if _is_nested(arguments[name])]
    place = rank if kind in ("all_gather", "gather") else None
    return Buffers(inputs, outputs, tensors(lists) if kind in _WITH_A_LIST else (), place)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list):
        for element in value:
            yield from tensors_in(element)
    else:
        yield value


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)


def _nbytes(tensor: torch.Tensor) -> int:
    return torch.numel(tensor) * tensor.dtype.itemsize


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def parcels(name: str, arguments: dict[str, Any], buffers: Buffers, size: int) -> dict[str, Any]:
    """The `sends` and `receives` of an Operation."""
    if name not in ("send", "recv", "all_to_all"):
        return {}
    if "input" in arguments:
        return {
            "sends": _split(arguments["input"], arguments["input_split_sizes"], size),
            "receives": _split(arguments["output"], arguments["output_split_sizes"], size),
        }
    return {
        "sends": tuple((dtype_of(t), (*t.shape,), _nbytes(t)) for t in buffers.inputs),
        "receives": tuple((dtype_of(t), (*t.shape,), _nbytes(t)) for t in buffers.outputs),
    }


def _split(tensor: torch.Tensor, rows: Sequence[int], size: int) -> Sequence[Parcel]:
    """Each part is given as flat, since one side often takes in rows what the other sent flat."""
    row = math.prod(tensor.shape[1:])
    counts = [n * row for n in rows] if rows else [torch.numel(tensor) // size] * size
    return tuple((dtype_of(tensor), (count,), count * tensor.dtype.itemsize) for count in counts)
