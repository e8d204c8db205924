"""The patches that show waits on stores, on futures and in DDP."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch as real_torch

from pytest_distparallel.internals.of_torch import intercept_method
from pytest_distparallel.internals.originals import functools, sys
from pytest_distparallel.internals.torch_originals import dist

Observer = Callable[..., Any]

STORE_READS = ("get", "multi_get", "wait")
STORE_WRITES = ("set", "multi_set", "add", "append", "compare_set", "queue_push")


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


def intercept_future_use(wait: Observer, then: Observer, collect: Observer) -> None:
    """Call `wait(proceed, future)`, `then(proceed, future, ...)`, `collect(proceed, futures)`."""
    intercept_method(real_torch._C.Future, "wait", wait)
    for name in ("then", "add_done_callback"):
        intercept_method(real_torch._C.Future, name, then)
    collect_all = real_torch._C._collect_all

    def observed(futures: list[Any]) -> Any:
        return collect(functools.partial(collect_all, futures), futures)

    real_torch._C._collect_all = observed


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
