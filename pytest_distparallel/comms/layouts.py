"""How a call's tensors lie in memory, and what NCCL would refuse or get wrong in the call.

torch has two NCCL backends. `is_rewritten` chooses the rules of the newer, in c10d/nccl2.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_distparallel.comms.describe import WITH_TWO_BUFFERS, Buffers, dtype_of
from pytest_distparallel.comms.operators import Operator
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.protocol.calls import Flaw

_DTYPES = {
    *("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"),
}
_VIEW_COMPLEX_AS_REAL = ("all_reduce", "reduce", "broadcast")
_BITWISE = {dist.ReduceOp.RedOpType.__members__[op].value: op for op in ("BAND", "BOR", "BXOR")}


def layouts(
    operator: Operator,
    arguments: Mapping[str, Any],
    buffers: Buffers,
    is_portable: bool,
    is_rewritten: bool,
) -> dict[str, Any]:
    """The `shapes` and `flaw` of an Operation."""
    is_rewritten &= is_portable
    staged = _staged(operator, buffers, is_rewritten)
    flaw = next(_in_strides(operator, buffers, staged, is_rewritten), None)
    if is_portable:
        flaw = flaw or next(_in_formats(operator, buffers, staged), None)
        flaw = flaw or next(_refusals(operator, arguments, buffers), None)
    shapes = {
        (torch.numel(t), f"{list(t.shape)}{'' if id(t) in staged else _order(t)}"): None
        for t in _shared(operator, arguments, buffers)
    }
    return {"shapes": tuple(shapes), "flaw": flaw}


def _shared(
    operator: Operator, arguments: Mapping[str, Any], buffers: Buffers
) -> Sequence[torch.Tensor]:
    """The tensors whose shapes should be the same on all members."""
    if operator.kind == "scatter" or (operator.kind == "all_gather" and buffers.listed):
        return buffers.outputs
    if operator.kind == "all_to_all" and "input" not in arguments:
        return []
    return buffers.inputs or buffers.outputs


def _staged(operator: Operator, buffers: Buffers, is_rewritten: bool) -> set[int]:
    """The ids of those that go through a flat copy, so that their strides do no harm."""
    has_one_shape = len({tensor.shape for tensor in buffers.listed}) == 1
    # Neither backend has all_gather_coalesced in the form that torch documents.
    is_copied = _is_coalesced(operator) or (has_one_shape and not is_rewritten)
    return set(map(id, buffers.listed)) if is_copied else set()


def _is_coalesced(operator: Operator) -> bool:
    return "coalesced" in operator.name


def _in_strides(
    operator: Operator, buffers: Buffers, staged: set[int], is_rewritten: bool
) -> Iterator[Flaw]:
    # Here the old backend takes any order, and leaves it to the ranks to agree on one.
    takes_any_order = not is_rewritten and (
        operator.kind in ("send", "recv")
        or (operator.kind == "all_reduce" and _is_coalesced(operator))
    )
    for tensor in (*buffers.inputs, *buffers.outputs):
        if not (
            id(tensor) in staged or is_packed(tensor) or (takes_any_order and _is_dense(tensor))
        ):
            yield Flaw("strided", _show(tensor))


def _in_formats(operator: Operator, buffers: Buffers, staged: set[int]) -> Iterator[Flaw]:
    if staged:
        if operator.kind == "reduce_scatter" and _order(buffers.outputs[0]):
            yield Flaw("unwritten", f"an output of {_show(buffers.outputs[0])}")
    elif operator.kind in WITH_TWO_BUFFERS:
        together: list[Sequence[torch.Tensor]] = [(*buffers.inputs, *buffers.outputs)]
        if _is_coalesced(operator):
            together = list(zip(buffers.inputs, buffers.outputs, strict=False))
        for tensors in together:
            if (last := next(filter(_order, tensors), None)) is None:
                continue
            for other in filter(torch.numel, tensors):
                if other.ndim != last.ndim or not _has_channels_last(other):
                    yield Flaw("formats", f"{_show(last)} and {_show(other)}")


def _refusals(operator: Operator, arguments: Mapping[str, Any], buffers: Buffers) -> Iterator[Flaw]:
    for tensor in (*buffers.inputs, *buffers.outputs):
        is_viewed = tensor.dtype.is_complex and operator.kind in _VIEW_COMPLEX_AS_REAL
        if dtype_of(tensor) not in _DTYPES and not is_viewed:
            yield Flaw("dtype", dtype_of(tensor))
    # Older versions of torch do not let Python see which it is.
    if (read := getattr(arguments.get("reduce_op"), "op", None)) and read() in _BITWISE:
        yield Flaw("bitwise", f"ReduceOp.{_BITWISE[read()]}")


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether NCCL takes it for contiguous: that is, in the format that its strides suggest."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return True
    if not (_has_channels_last(tensor) and _is_dense(tensor)):
        return False
    # Even a dimension of size 1 must have a stride that fits its place.
    extent = 1
    for dimension in _channels_last(tensor.ndim):
        if tensor.stride(dimension) < extent:
            return False
        extent = tensor.stride(dimension) * tensor.shape[dimension]
    return True


def _channels_last(ndim: int) -> list[int]:
    """The dimensions, from the innermost in memory."""
    return [1, *range(ndim - 1, 1, -1), 0]


def _innermost_first(tensor: torch.Tensor) -> list[int]:
    return sorted((d for d, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)


def _has_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim in (4, 5) and _innermost_first(tensor) == [
        dimension for dimension in _channels_last(tensor.ndim) if tensor.shape[dimension] > 1
    ]


def _is_dense(tensor: torch.Tensor) -> bool:
    extent = 1
    for dimension in _innermost_first(tensor):
        if tensor.stride(dimension) != extent:
            return False
        extent *= tensor.shape[dimension]
    return True


def _order(tensor: torch.Tensor) -> str:
    """How its elements lie in memory, if with no gaps and not in the usual order."""
    if tensor.layout is not torch.strided or tensor.is_contiguous() or not _is_dense(tensor):
        return ""
    if _has_channels_last(tensor):
        return " with channels last"
    return f" with its dimensions in the order {_innermost_first(tensor)[::-1]}"


def _show(tensor: torch.Tensor) -> str:
    return f"shape {list(tensor.shape)} with strides {list(tensor.stride())}"
