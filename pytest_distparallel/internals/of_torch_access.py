"""Shows which tensors a thread's operators read and write, and changes nothing that they do.

A dispatch mode would: torch takes other paths under one, and the profiler shows it. So this is the
fallback of a dispatch key that torch has no use for, and a thread has that key while it is watched.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import torch as real_torch

from pytest_distparallel.internals.of_python import frame_at, watch_imports
from pytest_distparallel.internals.of_torch import BACKWARD_FUNCTION, hide_from_compiler, unobserved
from pytest_distparallel.internals.originals import functools, sys, threading
from pytest_distparallel.internals.torch_originals import torch

# Whether a tensor is written, and whether perhaps only some of its elements are touched.
Access = tuple[real_torch.Tensor, bool, bool]

# It comes before autograd, and after the key at which modes and subclasses note a thread's keys.
_KEY_NAME = "DeferredInit"
# These read a tensor's memory without any operator, or with more of it than they need.
_READERS = {
    "tolist": "tolist",
    "__repr__": "printing",
    "__reduce_ex__": "pickling",
    "__deepcopy__": "deepcopy",
}
_SHALLOW_COPY = copy.copy.__code__
# Operators that look at no element, although their schemas do not say so.
_BLIND = (
    *("new_", "sym_", "is_", "_has_", "size", "stride", "dim", "numel", "storage_offset"),
    *("result_type", "_unsafe_view", "unsafe_split", "unsafe_chunk", "record_stream"),
    *("wait_tensor", "_wrap_tensor", "_assert_tensor_metadata"),
)
# Those that pick elements by index.
_PICKING = (
    *("index", "_index", "_unsafe_index", "gather", "scatter", "take", "put"),
    *("masked_", "embedding"),
)
# torch gives their results a subclass, which it cannot once Python has seen them.
_FOR_SUBCLASSES = (
    *("detach", "alias", "lift_fresh", "empty.memory_format", "empty_strided"),
    *("to.device", "to.dtype", "to.dtype_layout"),
)


def after_each_backward_pass(observer: Callable[[], None]) -> None:
    """The engine undoes whatever a hook did to its thread's keys."""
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


class _Thread(threading.local):
    # How many compiled functions it is in.
    compiled = 0


class AccessWatch:
    """While it is on, `observer(name, accesses)` hears of what this thread does to tensors."""

    def __init__(self, observer: Callable[[str, Sequence[Access]], None]) -> None:
        self._observer = observer
        self._key: Any = torch._C._parse_dispatch_key(_KEY_NAME)
        self._keys = torch._C.DispatchKeySet(self._key)
        self._below = torch._C._dispatch_keyset_full_after(self._key)
        self._thread, self._lock = _Thread(), threading.RLock()
        self._is_on = False
        self._stock: dict[str, object] = {}
        self._libraries: list[real_torch.library.Library] = []
        self._traits: dict[object, _Traits] = {}
        self._passed: set[str] = set()
        hide_from_compiler(AccessWatch._kernel)

    def paused(self) -> AbstractContextManager[None]:
        """For a backend's own operators, and for the threads that inherit this one's keys."""
        return torch._C._ExcludeDispatchKeyGuard(self._keys)

    def switch(self, on: bool) -> None:
        if on != self._is_on:
            with self._lock:
                if not self._libraries:
                    self._register()
                self._is_on = on
                self._patch_readers(on)
        if self._libraries:
            self._set_key()

    def _set_key(self) -> None:
        is_watched = self._is_on and not self._thread.compiled
        torch._C._dispatch_tls_set_dispatch_key_included(self._key, is_watched)

    def _register(self) -> None:
        """Not before it is needed, which in most tests is never."""
        self._libraries = [real_torch.library.Library(name, "IMPL") for name in ("_", "aten")]
        self._libraries[0].fallback(self._kernel, _KEY_NAME, with_keyset=True)
        for name in _FOR_SUBCLASSES:
            self._let_pass(name)
        # Higher-order operators are dispatched in Python, which knows no fallback.
        ops: Any = real_torch._ops
        compute = ops._compute_keyset
        ops._compute_keyset = lambda *arguments: compute(*arguments) - self._keys
        self._follow_compiler()
        watch_imports(lambda _: None, self._follow_compiler)

    def _let_pass(self, name: str) -> None:
        with self._lock:
            if name not in self._passed:
                self._passed.add(name)
                self._libraries[1].impl(name, real_torch.library.fallthrough_kernel, _KEY_NAME)

    def _follow_compiler(self) -> None:
        """Compiled code goes unwatched, as its guards see a thread's keys and would recompile."""
        module = sys.modules.get("torch._dynamo.eval_frame")
        context = getattr(module, "_TorchDynamoContext", None)
        if context is None or "enter_exit_hooks" in vars(context):
            return

        def count(step: int) -> Callable[[], object]:
            self._thread.compiled += step
            self._set_key()
            return leave

        enter, leave = functools.partial(count, 1), functools.partial(count, -1)

        def hooks_of(instance: object) -> list[object]:
            if enter not in (hooks := vars(instance)["enter_exit_hooks"]):
                hooks.append(enter)
            return hooks

        for function in (count, hooks_of):
            hide_from_compiler(function)
        context.enter_exit_hooks = property(
            hooks_of, lambda instance, hooks: vars(instance).update(enter_exit_hooks=hooks)
        )

    def _patch_readers(self, on: bool) -> None:
        for name, method in self._stock.items():
            if method:
                setattr(torch.Tensor, name, method)
            else:
                delattr(torch.Tensor, name)
        self._stock = {name: vars(torch.Tensor).get(name) for name in _READERS if on}
        for name in self._stock:
            setattr(torch.Tensor, name, self._reader(name))

    def _reader(self, name: str) -> Callable[..., Any]:
        method = getattr(torch.Tensor, name)

        @functools.wraps(method)
        def read(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if frame_at(1).f_code is not _SHALLOW_COPY:
                self._observer(_READERS[name], [(tensor, False, False)])
            if not has_own_memory(tensor):
                return method(tensor, *arguments, **keywords)
            with self.paused():
                return method(tensor, *arguments, **keywords)

        hide_from_compiler(read)
        return read

    def _kernel(self, keys: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (traits := self._traits.get(operator)) is None:
            traits = self._traits[operator] = _Traits.of(operator)
            if operator.namespace == "aten" and not traits.roles:
                self._let_pass(operator.name().removeprefix("aten::"))
        if not traits.roles:
            return self._go_on(keys, operator, traits, args, kwargs)
        with self.paused():
            # A mode comes back here with what it really runs, and a tracing one touches no data.
            if not torch._C._len_torch_dispatch_stack():
                self._observer(traits.name, traits.accesses(args, kwargs))
            return self._go_on(keys, operator, traits, args, kwargs)

    def _go_on(self, keys: Any, operator: Any, traits: _Traits, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        for place in traits.tensor_places:
            if place < len(args) and isinstance(args[place], _NUMBERS):
                # Only this way in takes a number for a tensor. That key's fallback just goes on.
                with unobserved(), self.paused():
                    return operator._op_dk(_SNAPSHOT, *args, **kwargs)
        return operator._handle.redispatch_boxed(keys & self._below, *args, **kwargs)


_NUMBERS = int, float, complex, real_torch.SymInt, real_torch.SymFloat, real_torch.SymBool
_SNAPSHOT = real_torch._C.DispatchKey.PythonTLSSnapshot


@dataclass(frozen=True)
class _Traits:
    name: str
    # The arguments whose elements it touches: their places, their names, and whether it writes.
    roles: Sequence[tuple[int, str, bool]]
    picks: bool
    tensor_places: Sequence[int]
    # For one that copies a view, such as narrow_copy, the operator that makes the view.
    view: Any = None

    @classmethod
    def of(cls, operator: Any) -> _Traits:
        namespace, _, name = operator._schema.name.partition("::")
        arguments = list(enumerate(operator._schema.arguments))
        places = [place for place, argument in arguments if str(argument.type) == "Tensor"]
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
        is_blind = namespace in ("prim", "c10d") or torch.Tag.inplace_view in operator.tags
        is_blind |= namespace in ("aten", "_c10d_functional") and (
            name.startswith(_BLIND) or name.endswith("_like")
        )
        # The operators that a composite one is made of come here too.
        if is_blind or (has("CompositeImplicitAutograd") and not has("CPU")):
            return cls(name, (), False, places)
        roles = [
            (place, argument.name, argument.alias_info is not None)
            for place, argument in arguments
            if "Tensor" in str(argument.type)
            # What is aliased and not written only gets a view.
            if argument.alias_info is None or argument.alias_info.is_write
        ]
        view = None
        if torch.Tag.view_copy in operator.tags and len(roles) == 1:
            views = getattr(torch.ops.aten, name.removesuffix("_copy"), None)
            view = getattr(views, operator._overloadname, None)
        return cls(name, roles, namespace == "aten" and name.startswith(_PICKING), places, view)

    def accesses(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Access]:
        if self.name == "_to_copy" and getattr(kwargs.get("device"), "type", "") == "meta":
            return []
        if self.view and has_own_memory(args[0]):
            # The profiler would show our look at the view, so under one the copy counts as a pick.
            if torch._C._autograd._profiler_enabled():
                return [(args[0], False, True)]
            with suppress(RuntimeError, IndexError), unobserved(), torch.no_grad():
                return [(part, False, False) for part in _tensors(self.view(*args, **kwargs))]
        return [
            (tensor, is_written, self.picks)
            for place, name, is_written in self.roles
            for tensor in _tensors(args[place] if place < len(args) else kwargs.get(name))
        ]


def _tensors(value: object) -> Iterator[real_torch.Tensor]:
    for element in value if isinstance(value, list | tuple) else (value,):
        if isinstance(element, torch.Tensor):
            yield element


def storage_address(tensor: real_torch.Tensor) -> int:
    """What tells its storage from all others that are alive. 0 if it has none."""
    native: Any = torch._C
    return int(native._storage_address(tensor)) if native._has_storage(tensor) else 0


def has_own_memory(tensor: real_torch.Tensor) -> bool:
    """Not a sparse, a nested or a meta tensor, nor one that wraps others."""
    with unobserved():
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_dense and not is_wrapper and torch._C._has_storage(tensor)
