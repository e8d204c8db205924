"""Says what a c10d call is: its group, its data, and the line that made it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_distparallel.comms.operators import Operator
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Parcel
from pytest_distparallel.wording import name_ranks

_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_world_ranks: list[int] = []


@dataclass(frozen=True)
class Group:
    lane: str
    title: str
    members: Sequence[int]
    # The device types for which the backend tells transfers apart by their tag.
    tagged: frozenset[str]
    # As in "cpu:gloo,cuda:nccl".
    backends: str


def renumber(ranks: Sequence[int]) -> None:
    """Say which of the world's ranks those of the default group are. Empty if the same."""
    _world_ranks[:] = ranks


def in_the_world(members: Sequence[int]) -> list[int]:
    return [_world_ranks[member] if _world_ranks else member for member in members]


def describe_group(group: dist.ProcessGroup, with_tags: Sequence[str] = ()) -> Group | None:
    """None for a group whose members we cannot name, or that moves no data."""
    members, backend, by_device = private_torch.registration_of(group) or ([], "fake", "")
    title, members = "the default group", in_the_world(members)
    if group is not dist.group.WORLD:
        title = f"group {group.group_name[:8]} of {name_ranks(members)}"
        if group.group_desc != "undefined":
            kind = group.group_desc.removeprefix("mesh_")
            title = f"the {kind} group of {name_ranks(members)}"
    lane = lanes.group_lane(group.group_name, members)
    pairs = by_device.split(",")
    tagged = frozenset(pair.partition(":")[0] for pair in pairs if pair.split(":")[-1] in with_tags)
    described = Group(lane, title, tuple(members), tagged, by_device)
    return None if backend == "fake" else described


def describe_call(
    me: int,
    name: str,
    group: Group,
    arguments: dict[str, Any],
    tensors: list[torch.Tensor],
    must_agree: bool,
) -> dict[str, Any]:
    data = _show(tensors) if must_agree else ""
    fields = {"name": name, "group": group.title, "lane": group.lane, "members": group.members}
    if name in ("send", "recv"):
        index = arguments.get("dst", arguments.get("src"))
        peer = lanes.ANY_SOURCE if index is None else _member(group, index)
        tag, is_tagged = arguments["tag"], tensors and tensors[0].device.type in group.tagged
        ends = (me, peer) if name == "send" else (peer, me)
        return fields | {
            "lane": lanes.transfer_lane(group.lane, tag if is_tagged else 0, *ends),
            "members": ends,
            "signature": str(sum(torch.numel(t) * t.dtype.itemsize for t in tensors)),
            "data": data,
            "peer": peer,
            "tag": tag,
        }
    details = ""
    if "reduce_op" in arguments and (op := _reduce_op(arguments["reduce_op"])) != "SUM":
        details += f", {op}"
    if "root_rank" in arguments:
        details += f", root {_member(group, arguments['root_rank'])}"
    size = f"{tensors[0].dtype} {sum(torch.numel(t) for t in tensors)}" if data else ""
    return fields | {"signature": f"{name} {size}{details}", "data": data + details}


def _member(group: Group, index: int) -> int:
    # The backend will refuse a rank that is out of range.
    return group.members[index] if 0 <= index < len(group.members) else index


def _show(tensors: list[torch.Tensor]) -> str:
    if not tensors:
        return ""
    first = f"{dtype_of(tensors[0])}{list(tensors[0].shape)}"
    if len(tensors) == 1:
        return first
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return f"{len(tensors)} x {first}"
    return (
        f"{first} and {len(tensors) - 1} more, {sum(torch.numel(t) for t in tensors)} values in all"
    )


def _reduce_op(boxed: Any) -> str:
    # Older versions of torch do not let Python see which it is.
    read = getattr(boxed, "op", None)
    return _REDUCE_OPS.get(read(), "SUM") if read else "SUM"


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
