"""Private names of torch. tests/internals/test_internals.py fails when one moves."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d

# The function in which a thread sits while the autograd engine works for it.
BACKWARD_FUNCTION = "_engine_run_backward"


def is_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == BACKWARD_FUNCTION


def is_in_bad_fork(device_type: str) -> bool:
    """In a forked process: whether the parent had initialised this device's driver."""
    return bool(getattr(getattr(torch, device_type, None), "_is_in_bad_fork", bool)())


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing a function and its callees, without importing dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]


@functools.cache
def operator_arguments(namespace: str, name: str) -> list[str] | None:
    """An operator's argument names, or None if this torch lacks it."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return packet and [argument.name for argument in packet.default._schema.arguments]


def intercept_operator(
    namespace: str, name: str, observer: Callable[[Callable[[], Any], tuple[Any, ...]], Any]
) -> None:
    """Call `observer(proceed, arguments)` whenever an operator is about to reach its backend.

    BackendSelect comes after dispatch modes, tensor subclasses and autograd, and is never
    switched off, so the observer sees each real call once, from Python or from C++.
    """
    operator = getattr(getattr(torch.ops, namespace), name).default
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        return observer(lambda: operator.redispatch(keyset & below, *arguments), arguments)

    hide_from_compiler(kernel)
    library_for(namespace).impl(name, kernel, "BackendSelect", with_keyset=True)


@functools.cache
def library_for(namespace: str) -> torch.library.Library:
    """Our kernels stay registered for as long as this lives."""
    return torch.library.Library(namespace, "IMPL")


def intercept_group_creation(observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, name, members, rank, size, backend, timeout)` for each new group.

    `members` is empty for a default group.
    """
    create = distributed_c10d._new_process_group_helper
    signature = inspect.signature(create)
    wanted = ("group_name", "global_ranks_in_group", "group_rank", "group_size", "backend")

    @functools.wraps(create)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        proceed = functools.partial(create, *arguments, **keywords)
        return observer(proceed, *(given[name] for name in wanted), given.get("timeout"))

    distributed_c10d._new_process_group_helper = observed


def intercept_group_split(observer: Callable[[Callable[[], Any], dist.ProcessGroup], Any]) -> None:
    """Call `observer(proceed, parent)` for each split, by which a bound world makes its meshes."""
    # torch 2.8 splits in Python, with no one call to watch.
    if hasattr(dist.ProcessGroup, "split_group"):
        _intercept_method("split_group", observer)


def splitting_backend() -> str | None:
    """The backend for which `new_group` splits the default group, which takes all of its ranks."""
    group = dist.group.WORLD
    source = group and group.bound_device_id and distributed_c10d._get_split_source(group)
    return str(source.name()) if source else None


def intercept_batch_end(observer: Callable[[Callable[[], Any], dist.ProcessGroup], Any]) -> None:
    """Call `observer(proceed, group)` when a backend is to launch the calls it has coalesced."""
    _intercept_method("_end_coalescing", observer)


def _intercept_method(name: str, observer: Callable[..., Any]) -> None:
    method = getattr(dist.ProcessGroup, name)

    def observed(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return observer(lambda: method(group, *arguments, **keywords), group)

    hide_from_compiler(observed)
    setattr(dist.ProcessGroup, name, observed)


def groups_in_a_batch() -> Collection[dist.ProcessGroup]:
    """An exception inside a batch leaves its group here, and its later collectives unlaunched."""
    return distributed_c10d._world.pg_coalesce_state.keys()


def set_default_group_timeout(timeout: timedelta) -> None:
    """New groups do not inherit the default group's timeout, and NCCL's own is 10 minutes."""
    distributed_c10d._get_default_timeout = lambda backend: timeout


def intercept_rendezvous(store_at: Callable[[int, int], dist.Store | None]) -> None:
    """Let `store_at(port, world_size)` supply the store for an env:// or tcp:// initialisation."""
    module: Any = importlib.import_module("torch.distributed.rendezvous")
    create = module._create_c10d_store

    def create_or_reuse(
        host: str, port: int, rank: int, size: int, *rest: Any, **named: Any
    ) -> Any:
        store = store_at(port, size)
        return create(host, port, rank, size, *rest, **named) if store is None else store

    module._create_c10d_store = create_or_reuse


def load_device_mode() -> None:
    """Import what `torch.get_default_device` imports on first use."""
    importlib.import_module("torch.utils._device")


def mute_call_log() -> None:
    """torch logs each failed call for nobody; pytest would capture it as noise on every peer."""
    importlib.import_module("torch.distributed.c10d_logger")._c10d_logger.disabled = True


def live_groups() -> set[dist.ProcessGroup]:
    return set(distributed_c10d._world.pg_names)


def group_name_seeds() -> tuple[int, int]:
    """What torch derives the next group's name from. Ranks that differ here cannot meet in it."""
    return distributed_c10d._world.group_count, len(distributed_c10d._world.pg_names)


def backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
    return group._get_backend(torch.device(device_type))


def group_timeout(group: dist.ProcessGroup, device_type: str) -> float | None:
    try:
        return float(backend_of(group, device_type).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return None


def source_of(work: dist.Work) -> int:
    """The group rank that a completed receive from any source heard from."""
    return int(work._source_rank())


def entered_modes() -> tuple[int, ...]:
    """How many function modes, dispatch modes and meshes this thread is inside."""
    meshes = sys.modules["torch.distributed.device_mesh"]._mesh_resources.mesh_stack
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), len(meshes)


def is_mesh_slice(constructor_keywords: dict[str, Any]) -> bool:
    return not constructor_keywords.get("_init_backend", True)


def unobserved() -> Any:
    """A context in which our own look at tensors does not reach a test's TorchFunctionMode."""
    return torch._C.DisableTorchFunction()


def print_options() -> dict[str, Any]:
    return vars(torch._tensor_str.PRINT_OPTS)


def sharding_caches() -> Iterator[Callable[[], None]]:
    """A function that clears each of DTensor's caches that is keyed by a mesh."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, _redistribute

    propagator = DTensor._op_dispatcher.sharding_propagator
    yield propagator.propagate_op_sharding.cache.cache_clear
    yield _redistribute._gen_transform_infos.cache_clear
    # These two came after torch 2.8.
    if hasattr(torch._C, "_clear_DTensor_sharding_propagator_cache"):
        yield torch._C._clear_DTensor_sharding_propagator_cache
    if hasattr(_redistribute, "clear_redistribute_planner_cache"):
        yield _redistribute.clear_redistribute_planner_cache


def run_on_backward_thread(device: torch.device, function: Callable[[], None]) -> None:
    """Call a function on the thread that runs this device's backward passes, unseen by modes."""
    with (
        unobserved(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(False),
        torch.autograd.set_multithreading_enabled(True),
    ):
        leaf = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        leaf.register_hook(lambda _: function())
        leaf.backward(leaf.detach())


class EmbeddingMasks:
    """DTensor's cached shardings hold a sharded embedding's mask until its output is reduced."""

    def __init__(self) -> None:
        self._used: dict[int, Any] | None = None
        # There, shardings with different masks are equal, so a cache gives one for the other.
        self._are_mixed_up = torch.__version__ < "2.11"
        self.any_left_over()

    def any_left_over(self) -> bool:
        """Whether the caches may hold a mask that was made since the last call."""
        if self._are_mixed_up:
            return True
        module: Any = sys.modules.get("torch.distributed.tensor._ops._mask_buffer")
        if module is None or self._used is None:
            if module is not None:
                self._watch(module.MaskBuffer)
            # Not watched so far.
            return True
        left_over = any(buffer.refcount for buffer in self._used.values())
        self._used.clear()
        return left_over

    def _watch(self, buffer_class: Any) -> None:
        self._used = used = {}
        materialize = buffer_class.materialize_mask

        def materialize_mask(buffer: Any, mask: torch.Tensor) -> None:
            if not torch.compiler.is_compiling():
                used[id(buffer)] = buffer
            materialize(buffer, mask)

        buffer_class.materialize_mask = materialize_mask


def forget_sharded_rng() -> None:
    module: Any = sys.modules.get("torch.distributed.tensor._random")
    if module is not None:
        module._rng_tracker = None


def has_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.convert_frame")
    return module is not None and bool(module.input_codes.seen)
