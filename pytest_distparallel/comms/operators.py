"""The dispatcher's operators for communication: which there are, and how to watch them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_distparallel.compat.originals import functools
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_torch import hide_from_compiler
from pytest_distparallel.compat.torch_originals import torch

_KERNELS = Patch(
    Where.CHECKS,
    "A kernel for each `c10d` operator and functional wait; inside `world.record()`, also with "
    "the checks off",
    "To see every collective, send and receive",
)

Observer = Callable[[Callable[[], Any], dict[str, Any]], Any]

# Operator: its public name, and the argument whose dtype and size all members must agree on.
OPERATORS: dict[str, tuple[str, int | None]] = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all", None),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("monitored_barrier", None),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
_OF_A_TRANSFER = re.compile(r"(^|_)(dst|dest|destination|target|src|source|peer|tag)s?(_|$)")


@dataclass(frozen=True)
class Operator:
    """One of c10d's operators, as far as its schema and `OPERATORS` tell."""

    # Without the namespace, and with the overload's name if it has one.
    name: str
    # Its public name, such as "all_reduce". None if nothing says how its calls pair up.
    kind: str | None
    # The names of its arguments: the process group, and those that hold its data.
    group: str = ""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    in_place: Sequence[str] = ()
    # The one whose dtype and size all members must agree on.
    agreed: str | None = None


@functools.cache
def c10d_operators() -> list[Operator]:
    """All that this torch has, but for those that cannot communicate."""
    described = (describe(name, schema) for name, schema in _schemas("c10d"))
    return [operator for operator in described if operator]


@functools.cache
def tensor_waits() -> list[str]:
    """The operators with which functional collectives are waited for."""
    return [name for name, _ in _schemas("_c10d_functional") if name.startswith("wait_")]


def prepare() -> None:
    """Do once what each process that is forked from this one would otherwise do."""
    c10d_operators()
    tensor_waits()
    library_for("c10d")


class NewOperators:
    """Finds those that have been defined since `c10d_operators` was first asked."""

    def __init__(self) -> None:
        self._known = {operator.name for operator in c10d_operators()}
        self._in_use = len(vars(torch.ops.c10d))

    def take(self) -> list[Operator]:
        # Listing the operators takes milliseconds. The namespace keeps each that Python has used.
        before, self._in_use = self._in_use, len(vars(torch.ops.c10d))
        if self._in_use == before:
            return []
        new = [each for each in c10d_operators.__wrapped__() if each.name not in self._known]
        self._known.update(operator.name for operator in new)
        self._in_use = len(vars(torch.ops.c10d))
        return new


def _schemas(namespace: str) -> Iterator[tuple[str, Any]]:
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        if qualified.startswith(f"{namespace}::"):
            name = qualified.partition("::")[2]
            yield name, overload_of(namespace, name)._schema


def overload_of(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def describe(name: str, schema: Any) -> Operator | None:
    """None for an operator that has nothing to do with a group."""
    types = {argument.name: str(argument.type) for argument in schema.arguments}
    returns_work = any(str(value.type).endswith(".Work") for value in schema.returns[-1:])
    groups = [argument for argument, kind in types.items() if kind.endswith(".ProcessGroup")]
    if not (groups or returns_work or any("group" in argument for argument in types)):
        return None
    data = [
        argument
        for argument, kind in types.items()
        if kind in ("Tensor", "List[Tensor]", "List[List[Tensor]]")
    ]
    packet = name.partition(".")[0]
    kind, agreed = OPERATORS.get(packet, (None, None))
    # Each of torch's collectives takes this argument, and none of its transfers does.
    is_collective = returns_work and "async_op" in types
    is_collective &= not any(_OF_A_TRANSFER.search(name) for name in types if name not in data)
    if kind is None and is_collective:
        kind = packet.strip("_")
    needed = {"send": {"dst", "tag"}, "recv": {"tag"}}.get(kind or "", set())
    if kind is None or len(groups) != 1 or not needed <= types.keys() or len(data) <= (agreed or 0):
        return Operator(name, None)
    inputs = [argument for argument in data if "input" in argument]
    outputs = [argument for argument in data if "output" in argument]
    in_place = [argument for argument in data if argument not in (*inputs, *outputs)]
    shared = None if agreed is None else data[agreed]
    return Operator(name, kind, groups[0], inputs, outputs, in_place, shared)


def intercept_operator(
    name: str,
    observer: Observer,
    namespace: str = "c10d",
    library: torch.library.Library | None = None,
) -> None:
    """Call `observer(proceed, arguments)` whenever an operator is about to reach its backend.

    BackendSelect comes after dispatch modes, tensor subclasses and autograd, and is never
    switched off, so the observer sees each real call once, from Python or from C++. Trailing
    arguments that have their default value are left out.
    """
    operator = overload_of(namespace, name)
    names = [argument.name for argument in operator._schema.arguments]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keyset: Any, *values: Any, **keywords: Any) -> Any:
        return observer(
            lambda: operator.redispatch(keyset & below, *values, **keywords),
            dict(zip(names, values, strict=False), **keywords),
        )

    hide_from_compiler(kernel)
    (library or library_for(namespace)).impl(name, kernel, "BackendSelect", with_keyset=True)


def intercept_tensor_waits(observer: Observer) -> None:
    for name in tensor_waits():
        intercept_operator(name, observer, "_c10d_functional")


def intercept_functional_batches(observer: Observer) -> None:
    """The operator that `batch_isend_irecv` is compiled to, where torch has it."""
    if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
        intercept_operator("batch_p2p_ops", observer, "_c10d_functional")


@functools.cache
def library_for(namespace: str) -> torch.library.Library:
    """Our kernels stay registered for as long as this lives."""
    library = torch.library.Library(namespace, "IMPL")

    def destroy() -> None:
        library_for.cache_clear()
        library._destroy()

    _KERNELS.undone_by(destroy)
    return library


@contextlib.contextmanager
def passing_library(namespace: str) -> Iterator[torch.library.Library]:
    """One whose kernels are gone when the context ends."""
    library = torch.library.Library(namespace, "IMPL")
    with _KERNELS.undone_by(library._destroy):
        yield library
