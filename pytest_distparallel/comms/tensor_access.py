"""Shows which tensors a thread's operators read and write, and changes nothing that they do.

A dispatch mode would: torch takes other paths under one, and the profiler shows it. So these are
kernels for a dispatch key that torch has no use for, and a thread has that key while it is watched.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, cast

import torch as real_torch

from pytest_distparallel.comms import readers
from pytest_distparallel.comms.operators import overload_of
from pytest_distparallel.compat.interception import once_imported
from pytest_distparallel.compat.originals import functools, threading
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_torch import (
    BACKWARD_FUNCTION,
    hide_from_compiler,
    intercept_method,
    unobserved,
)
from pytest_distparallel.compat.torch_originals import torch

_ACCESS = Patch(
    Where.CHECKS,
    "From the first asynchronous call: aten's kernels for the key `DeferredInit`, and the "
    "ends of backward passes, inference mode and compiled code",
    "To see who touches a call's tensors before its wait",
)

# Whether a tensor is written, and whether perhaps only some of its elements are touched.
Access = tuple[real_torch.Tensor, bool, bool]

# It comes before autograd, modes and subclasses, and right after PythonTLSSnapshot.
_KEY_NAME = "DeferredInit"
# Operators that look at no element, although their schemas do not say so.
_BLIND = (
    *("new_", "sym_", "is_", "_has_", "size", "stride", "dim", "numel", "storage_offset"),
    *("result_type", "_unsafe_view", "unsafe_split", "unsafe_chunk", "record_stream"),
    *("_assert_tensor_metadata", "_sparse_coo_tensor", "sparse_compressed_tensor"),
)
# What is aliased and not written, as in `Tensor(a) self`, only gets a view.
_TAKES_DATA = re.compile(r"Tensor(?!\([^!)]*\))")
# Of their `self` they need only the shape.
_BACKWARD_BY_SHAPE = re.compile(r".*(pool|_pad)\dd(_with_indices)?_backward")
# Those that read or write some elements of their first argument, by index.
_PICKING = re.compile(
    r"(_unsafe_)?index|index_select|gather|take|masked_select|_?embedding(_bag.*)?"
    r"|(_?index|scatter|put|masked|embedding).*_"
)
# Python gets a number in place of a tensor that torch has made from one, with these dtypes.
_NUMBERS: dict[Any, real_torch.dtype] = {
    **dict.fromkeys((bool, real_torch.SymBool), torch.bool),
    **dict.fromkeys((int, real_torch.SymInt), torch.int64),
    **dict.fromkeys((float, real_torch.SymFloat), torch.float64),
    complex: torch.complex128,
}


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
    _ACCESS.set(real_torch.autograd, BACKWARD_FUNCTION, observed)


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
        key = cast("Any", torch._C._parse_dispatch_key(_KEY_NAME))
        self._key = key
        self._keys = torch._C.DispatchKeySet(key)
        self._below = torch._C._dispatch_keyset_full_after(key)
        self._thread, self._lock = _Thread(), threading.RLock()
        self._is_on = False
        self._libraries: list[real_torch.library.Library] = []
        hide_from_compiler(AccessWatch.run)

    def paused(self) -> AbstractContextManager[None]:
        """For a backend's own operators, and for the threads that inherit this one's keys."""
        return torch._C._ExcludeDispatchKeyGuard(self._keys)

    def switch(self, on: bool) -> None:
        if on != self._is_on:
            with self._lock:
                if not self._libraries:
                    self._register()
                self._is_on = on
                readers.observe(self._read, readers.READING if on else ())
        if self._libraries:
            self._set_key()

    def _set_key(self) -> None:
        is_watched = self._is_on and not self._thread.compiled
        torch._C._dispatch_tls_set_dispatch_key_included(self._key, is_watched)

    def _register(self) -> None:
        """Not before it is needed, which in most tests is never."""
        self._libraries = [real_torch.library.Library(name, "IMPL") for name in ("_", "aten")]
        self._libraries[0].fallback(real_torch.library.fallthrough_kernel, _KEY_NAME)
        for operator in _touching_operators():
            kernel = functools.partial(self.run, operator)
            self._libraries[1].impl(operator.qualified, kernel, _KEY_NAME, with_keyset=True)
        # Higher-order operators are dispatched in Python, which knows no fallback.
        ops: Any = real_torch._ops
        compute = ops._compute_keyset
        _ACCESS.set(ops, "_compute_keyset", lambda *arguments: compute(*arguments) - self._keys)
        intercept_method(
            _ACCESS, real_torch._C._InferenceMode, "__exit__", self._leave_inference_mode
        )
        _ACCESS.undone_by(once_imported("torch._dynamo.eval_frame", self._follow_compiler))
        _ACCESS.undone_by(self._unregister)

    def _unregister(self) -> None:
        self.switch(on=False)
        while self._libraries:
            self._libraries.pop()._destroy()

    def _leave_inference_mode(self, proceed: Callable[[], None], *_: object) -> None:
        """That puts back the keys which the thread had before."""
        proceed()
        self._set_key()

    def _follow_compiler(self, module: object) -> None:
        """Compiled code goes unwatched, as its guards see a thread's keys and would recompile."""
        context = getattr(module, "_TorchDynamoContext", None)
        if context is None:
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
        hooks = property(
            hooks_of, lambda instance, own: vars(instance).update(enter_exit_hooks=own)
        )
        _ACCESS.set(context, "enter_exit_hooks", hooks)

    def _read(self, method: str, tensor: Any, proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._observer(readers.READING[method], [(tensor, False, False)])
        if not has_own_memory(tensor):
            return proceed()
        with self.paused():
            return proceed()

    def run(self, operator: _Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The kernel of each operator."""
        __tracebackhide__ = True
        if not self._is_on:
            # Another thread has waited.
            self._set_key()
        with self.paused():
            if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None:
                self._observer(operator.name, operator.accesses(args, kwargs))
            places = [
                p for p, _, _ in operator.roles if p < len(args) and type(args[p]) in _NUMBERS
            ]
            if places and torch._C._should_allow_numbers_as_tensors(operator.name):
                # Only this way in makes such a tensor again. That key's fallback just goes on.
                with unobserved():
                    snapshot = torch._C.DispatchKey.PythonTLSSnapshot
                    return operator.overload._op_dk(snapshot, *args, **kwargs)
            if places:
                args = tuple(
                    _as_tensor(each) if p in places else each for p, each in enumerate(args)
                )
            return operator.overload._handle.redispatch_boxed(keys & self._below, *args, **kwargs)


def _as_tensor(number: Any) -> real_torch.Tensor:
    with unobserved(), torch._C._DisableTorchDispatch():
        return torch.scalar_tensor(number, dtype=_NUMBERS[type(number)], device="cpu")


def _touching_operators() -> Iterator[_Operator]:
    """Those of aten that read or write elements. A composite one comes here as its parts."""
    native: Any = torch._C
    having = native._dispatch_get_registrations_for_dispatch_key
    composite = set(having("CompositeImplicitAutograd")).difference(having("CPU"))
    for qualified in native._dispatch_get_all_op_names():
        full_name, _, overload = qualified.partition(".")
        namespace, _, name = full_name.partition("::")
        if namespace != "aten" or qualified in composite or name.startswith(_BLIND):
            continue
        # By its text, since each new rank would take a tenth of a second to look at the arguments.
        arguments, _, _ = str(native._get_schema(full_name, overload)).rpartition(") -> ")
        if _TAKES_DATA.search(arguments.partition("(")[2]):
            yield _Operator(qualified, name, overload or "default")


@dataclass
class _Operator:
    qualified: str
    name: str
    overload_name: str

    @functools.cached_property
    def roles(self) -> Sequence[tuple[int, str, bool]]:
        """The arguments that hold its data: their places, their names, and whether it writes."""
        return [
            (place, argument.name, argument.alias_info is not None)
            for place, argument in enumerate(self.overload._schema.arguments)
            if argument.alias_info is None or argument.alias_info.is_write
            if "Tensor" in str(argument.type)
        ]

    @functools.cached_property
    def overload(self) -> Any:
        return overload_of("aten", self.qualified.removeprefix("aten::"))

    @functools.cached_property
    def touched(self) -> Sequence[tuple[int, str, bool]]:
        if torch.Tag.inplace_view in self.overload.tags:
            return ()
        is_by_shape = self.name.endswith("_like") or _BACKWARD_BY_SHAPE.fullmatch(self.name)
        return [role for role in self.roles if not (is_by_shape and role[1] == "self")]

    @functools.cached_property
    def picks(self) -> bool:
        return bool(_PICKING.fullmatch(self.name))

    @functools.cached_property
    def view(self) -> Any:
        """For one that copies a view, such as narrow_copy, the operator that makes the view."""
        if torch.Tag.view_copy not in self.overload.tags or len(self.roles) > 1:
            return None
        views = getattr(torch.ops.aten, self.name.removesuffix("_copy"), None)
        return getattr(views, self.overload_name, None)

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
            (tensor, is_written, place == 0 and self.picks)
            for place, name, is_written in self.touched
            for tensor in _tensors(args[place] if place < len(args) else kwargs.get(name))
        ]


def _tensors(value: Any) -> Iterator[real_torch.Tensor]:
    """With those inside a DTensor, for one, since torch turns our key off for a subclass's code."""
    if type(value) is torch.Tensor:
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _tensors(element)
    elif hasattr(type(value), "__tensor_flatten__"):
        with unobserved():
            inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        yield from _tensors(inner)
    elif isinstance(value, torch.Tensor):
        yield value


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
