"""The patches that show waits: on works, futures, stores and devices, and in DDP."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch as real_torch

from pytest_distparallel.compat.originals import functools, sys
from pytest_distparallel.compat.private_torch import hide_from_compiler, intercept_method
from pytest_distparallel.compat.torch_originals import dist

Observer = Callable[..., Any]

STORE_READS = ("get", "multi_get", "wait")
STORE_WRITES = ("set", "multi_set", "add", "append", "compare_set", "queue_push")
_RETURNS_WORK = re.compile(r"\) -> [\w:.]*\bWork\b")

# As they were before we patched them.
is_done, when_done = real_torch._C.Future.done, real_torch._C.Future.add_done_callback


def intercept_stores(read: Observer, write: Observer) -> None:
    """Call `read(name, proceed, store, keys, ...)` and `write(proceed, store, keys, ...)`."""
    for name in STORE_READS:
        intercept_method(dist.Store, name, functools.partial(read, name))
    for name in STORE_WRITES:
        intercept_method(dist.Store, name, write)


def is_torchs_own(store: Any) -> bool:
    """Any other kind of store may have writers that we know nothing of."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return type(store) in (dist.TCPStore, dist.FileStore, dist.HashStore)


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
    """Call `poll(proceed, work)` and `order(proceed, work)`: waits by other names."""
    intercept_method(dist.Work, "is_completed", poll)
    for name in ("synchronize", "block_current_stream"):
        if hasattr(dist.Work, name):
            intercept_method(dist.Work, name, order)


def after_each_synchronize(device_type: str, observer: Callable[[], None]) -> None:
    """Of the whole device. In `torch._C` if that has it, as a name may have been imported."""
    places: list[tuple[object, str]] = [(real_torch._C, "_accelerator_synchronizeDevice")]
    module = real_torch.get_device_module(device_type)
    if hasattr(real_torch._C, own := f"_{device_type}_synchronize"):
        places.append((real_torch._C, own))
    elif module.synchronize is not real_torch.accelerator.synchronize:
        places.append((module, "synchronize"))
    for owner, name in places:
        setattr(owner, name, _followed_by(getattr(owner, name), observer))


def _followed_by(function: Callable[..., Any], observer: Callable[[], None]) -> Observer:
    @functools.wraps(function)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        result = function(*arguments, **keywords)
        observer()
        return result

    hide_from_compiler(observed)
    return observed


# That of the innermost frame of a thread which waits in such a synchronize.
SYNCHRONIZE_CODE = _followed_by(id, lambda: None).__code__


def is_future(value: object) -> bool:
    return isinstance(value, real_torch._C.Future)


def intercept_future_use(
    wait: Observer, then: Observer, collect: Observer, see_done: Callable[[Any], None]
) -> None:
    """Call `wait(proceed, future)`, `then(attach, future, callback)`, `collect(proceed, futures)`.

    `see_done(future)` follows each look that finds one complete.
    """
    kind: Any = real_torch._C.Future
    intercept_method(kind, "wait", wait)
    collect_all, jit_wait = real_torch._C._collect_all, real_torch._C.wait

    def attaching(method: Callable[..., Any]) -> Observer:
        def attach(future: object, callback: object) -> Any:
            __tracebackhide__ = True
            return then(functools.partial(method, future), future, callback)

        hide_from_compiler(attach, with_callees=False)
        return attach

    def look(proceed: Callable[[], Any], future: object) -> Any:
        __tracebackhide__ = True
        if (result := proceed()) is not False:
            see_done(future)
        return result

    def collected(futures: list[Any]) -> Any:
        return collect(functools.partial(collect_all, futures), futures)

    def waited(future: Any) -> Any:
        __tracebackhide__ = True
        return wait(functools.partial(jit_wait, future), future)

    for name in ("then", "add_done_callback"):
        setattr(kind, name, attaching(getattr(kind, name)))
    for name in ("done", "value"):
        intercept_method(kind, name, look)
    real_torch._C._collect_all, real_torch._C.wait = collected, waited  # type: ignore[assignment]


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


def backward_pass() -> int | None:
    """The id of the one that this thread works for."""
    task = real_torch._C._current_graph_task_id()
    return None if task == -1 else task


def around_end_of_backward_pass(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Call these around the final steps that others queue later in this pass, as DDP does."""
    queue = real_torch.autograd.Variable._execution_engine.queue_callback

    def first() -> None:
        before()
        queue(after)

    queue(first)


def is_completed_by_python(future: Any) -> bool:
    """Whether a test made it, so that only a thread which we can see could complete it."""
    rpc: Any = sys.modules.get("torch.distributed.rpc.api")
    serves_calls = rpc is not None and rpc._is_current_rpc_agent_set()
    return isinstance(future, real_torch.futures.Future) and not serves_calls
