"""The patches that show who touches a tensor, and how a test learns that a call is complete."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch as real_torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_distparallel.internals.of_torch import (
    BACKWARD_FUNCTION,
    hide_from_compiler,
    intercept_method,
)
from pytest_distparallel.internals.originals import functools
from pytest_distparallel.internals.torch_originals import dist, torch

Observer = Callable[..., Any]
# Whether a tensor is written, and whether perhaps only some of its elements are touched.
Access = tuple[real_torch.Tensor, bool, bool]

# These read a tensor's memory without any operator.
_READERS = ("tolist", "numpy", "__repr__", "__reduce_ex__")
# Operators that look at no element, although their schemas do not say so.
_BLIND = (
    *("new_", "sym_", "is_", "_has_", "size", "stride", "dim", "numel", "storage_offset"),
    *(
        "result_type",
        "_unsafe_view",
        "unsafe_split",
        "unsafe_chunk",
        "record_stream",
        "wait_tensor",
        "_wrap_tensor",
    ),
)
# Those that pick elements by index.
_PICKING = (
    *("index", "_index", "_unsafe_index", "gather", "scatter", "take", "put"),
    *("masked_", "embedding"),
)
_RETURNS_WORK = re.compile(r"\) -> [\w:.]*\bWork\b")
_COMPOSITE = real_torch._C.DispatchKey.CompositeImplicitAutograd


def intercept_group_calls(observer: Observer) -> None:
    """Call `observer(proceed, group, ...)` for each call whose work goes to Python."""
    for name in group_calls():
        intercept_method(dist.ProcessGroup, name, observer)


def group_calls() -> list[str]:
    """The methods of a process group that return a work, by the signatures that pybind11 writes.

    One that somebody has wrapped may have lost its signature.
    """
    return [
        name
        for name, method in vars(dist.ProcessGroup).items()
        if _RETURNS_WORK.search(method.__doc__ or "") or isinstance(method, FunctionType)
    ]


def intercept_completion(poll: Observer, order: Observer) -> None:
    """Call `poll(proceed, work or future)` and `order(proceed, work)`: waits by other names."""
    intercept_method(dist.Work, "is_completed", poll)
    intercept_method(real_torch._C.Future, "done", poll)
    for name in ("synchronize", "block_current_stream"):
        if hasattr(dist.Work, name):
            intercept_method(dist.Work, name, order)


def after_each_comm_hook(observer: Callable[[object], None]) -> None:
    """Call `observer(future)` with each future that goes back to DDP, which waits for it in C++."""
    distributed: Any = real_torch.distributed
    register = distributed._register_comm_hook

    def observed(
        reducer: object, state: object, hook: Callable[..., object], *rest: object
    ) -> None:
        @functools.wraps(hook)
        def run(state: object, bucket: object) -> object:
            __tracebackhide__ = True
            observer(future := hook(state, bucket))
            return future

        register(reducer, state, run, *rest)

    distributed._register_comm_hook = observed


def after_each_backward_pass(observer: Callable[[], None]) -> None:
    """The engine undoes whatever a hook did to its thread's modes."""
    run = getattr(real_torch.autograd, BACKWARD_FUNCTION)

    def observed(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            return run(*arguments, **keywords)
        finally:
            observer()

    hide_from_compiler(observed, with_callees=False)
    setattr(real_torch.autograd, BACKWARD_FUNCTION, observed)


class LaterNodes:
    """Calls `observer()` before each node that gets gradients from those that `follow` ran in."""

    def __init__(self, observer: Callable[[], None]) -> None:
        self._observer = observer
        self._hooks: dict[object, Any] = {}

    def follow(self) -> None:
        node = torch._C._current_autograd_node()
        for later, _ in node.next_functions if node else ():
            if later is not None and later not in self._hooks:
                self._hooks[later] = later.register_prehook(lambda _: self._observer())

    def forget(self) -> None:
        hooks, self._hooks = self._hooks, {}
        for hook in hooks.values():
            hook.remove()


class AccessWatch(TorchDispatchMode):
    """While it is on, `observer(name, accesses)` hears of what this thread does to tensors."""

    supports_higher_order_operators = True

    def __init__(self, observer: Callable[[str, Sequence[Access]], None]) -> None:
        super().__init__()
        self._observer = observer
        self._readers = {name: self._reader(name) for name in _READERS}
        self._stock = {name: vars(torch.Tensor).get(name) for name in _READERS}
        hide_from_compiler(AccessWatch.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import it, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def switch(self, on: bool) -> None:
        """It lies beneath the test's own modes, so that those can come and go."""
        depth = torch._C._len_torch_dispatch_stack()
        if on != any(torch._C._get_dispatch_stack_at(i) is self for i in range(depth)):
            popped = [torch._C._pop_torch_dispatch_stack(None) for _ in range(depth)]
            for mode in [self] * on + [mode for mode in reversed(popped) if mode is not self]:
                torch._C._push_on_torch_dispatch_stack(mode)
        for name, reader in self._readers.items():
            if on == (vars(torch.Tensor).get(name) is reader):
                continue
            if method := reader if on else self._stock[name]:
                setattr(torch.Tensor, name, method)
            else:
                delattr(torch.Tensor, name)

    def _reader(self, name: str) -> Callable[..., Any]:
        method = getattr(torch.Tensor, name)
        shown = {"__repr__": "printing", "__reduce_ex__": "pickling"}.get(name, name)

        @functools.wraps(method)
        def read(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            self._observer(shown, [(tensor, False, False)])
            return method(tensor, *arguments, **keywords)

        hide_from_compiler(read)
        return read

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        # Only torch's tracing modes come after this one, and under those no data is touched.
        if torch._C._len_torch_dispatch_stack() or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if any(kind is not torch.Tensor for kind in types):
            # A DTensor, for one, comes back here with its local tensors.
            return NotImplemented
        name, roles, picks, is_composite = _traits(func)
        if is_composite:
            # Only under inference mode do these come here whole.
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        accesses = [
            (tensor, is_written, picks)
            for place, argument, is_written in roles
            for tensor in _tensors(args[place] if place < len(args) else kwargs.get(argument))
        ]
        if accesses:
            self._observer(name, accesses)
        return func(*args, **kwargs)


@functools.cache
def _traits(operator: Any) -> tuple[str, list[tuple[int, str, bool]], bool, bool]:
    """Its name, the arguments whose elements it touches, whether it picks, whether it delegates."""
    namespace, _, name = operator._schema.name.partition("::")
    is_blind = name.startswith(_BLIND) or name.endswith("_like") or namespace in ("prim", "c10d")
    if is_blind or torch.Tag.inplace_view in operator.tags:
        return name, [], False, False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_composite = namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CPU")
    roles = [
        (place, argument.name, argument.alias_info is not None)
        for place, argument in enumerate(operator._schema.arguments)
        if "Tensor" in str(argument.type)
        # What is aliased and not written only gets a view.
        if argument.alias_info is None or argument.alias_info.is_write
    ]
    return name, roles, name.startswith(_PICKING), is_composite


def _tensors(value: object) -> Iterator[real_torch.Tensor]:
    for element in value if isinstance(value, list | tuple) else (value,):
        if isinstance(element, torch.Tensor):
            yield element


def has_own_memory(tensor: real_torch.Tensor) -> bool:
    """Not a sparse, a nested or a meta tensor, nor one that wraps others."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_dense and not is_wrapper and torch._C._has_storage(tensor)
