"""Private names of torch."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

import torch as real_torch
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d

from pytest_distparallel.compat.interception import leave_no_frames
from pytest_distparallel.compat.originals import ctypes, functools, sys
from pytest_distparallel.compat.patches import Patch
from pytest_distparallel.compat.torch_originals import dist, torch

# The function in which a thread sits while the autograd engine works for it.
BACKWARD_FUNCTION = "_engine_run_backward"
COMPILER_MODULE = "torch._dynamo"
# Where the public functions of torch.distributed are, and all that lies between them and a caller.
API_MODULE = "torch.distributed.distributed_c10d"
API_WRAPPERS = (API_MODULE, "torch.distributed.c10d_logger", "typing_extensions")
# The function there that makes every group, and the one that makes a store for env:// or tcp://.
NEW_GROUP_FUNCTION = "_new_process_group_helper"
DEFAULT_GROUP_DESCRIPTION = "default_pg"
RENDEZVOUS_MODULE, NEW_STORE_FUNCTION = "torch.distributed.rendezvous", "_create_c10d_store"
OPERATOR_MODULE = "torch._ops"
_BACKWARD_CODE = getattr(
    getattr(real_torch.autograd.graph, BACKWARD_FUNCTION, None), "__code__", None
)


def is_backward(code: CodeType) -> bool:
    return code is _BACKWARD_CODE


# The functions in which `torch.load` puts a tensor where it was saved from, and in which an object
# collective unpickles.
RESTORE_FUNCTION, UNPICKLE_FUNCTION = "default_restore_location", "_tensor_to_object"
# That of a `DataLoader`'s pinning thread, which takes on its maker's current device.
PINNING_FUNCTION = "_pin_memory_loop"


def manages_streams(file: str) -> bool:
    """Whether it is a part of torch that has streams of its own, such as FSDP."""
    within = file.rpartition("/torch/")[2]
    return within.startswith(("distributed/", "nn/parallel/")) and "c10d" not in within


def recomputes(frame: FrameType) -> bool:
    """In a backward pass: whether it is a checkpoint's, of the kind that may stop early."""
    module: Any = sys.modules.get("torch.utils.checkpoint")
    is_its_own = module is not None and frame.f_globals is vars(module)
    return is_its_own and frame.f_code is not module.CheckpointFunction.backward.__code__


def is_in_backward_pass() -> bool:
    """Whether this thread is working for the autograd engine."""
    return backward_pass() is not None


def is_in_bad_fork(device_type: str) -> bool:
    """In a forked process: whether the parent had initialised this device's driver."""
    return bool(getattr(getattr(real_torch, device_type, None), "_is_in_bad_fork", bool)())


def hide_from_compiler(function: Callable[..., Any], with_callees: bool = True) -> None:
    """Keep torch.compile from tracing a function and its callees, without importing dynamo."""
    skip = eval_frame._FrameAction.SKIP
    callees = skip if with_callees else eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]


def intercept_method(patch: Patch, owner: type, name: str, observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, self, ...)` in place of a method that is written in C++."""
    method = getattr(owner, name)

    def proceed(self: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        return method(self, *arguments, **keywords)

    # For a subclass written in Python, pybind11 takes our method for an override and calls it
    # again, unless the calling function has the method's name.
    proceed.__code__ = proceed.__code__.replace(co_name=name)

    def observed(self: object, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        call = functools.partial(proceed, self, arguments, keywords)
        try:
            return observer(call, self, *arguments, *keywords.values())
        except BaseException as error:
            leave_no_frames(error)
            raise

    hide_from_compiler(observed)
    patch.set(owner, name, observed)


def address_of(work: dist.Work) -> int:
    """What tells a work from all others that are alive, without keeping it or its tensors so.

    Each trip from C++ makes a new Python object for it, unless the last one is still alive.
    pybind11 puts the address of the C++ object right after that object's header.
    """
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value


def groups_in_a_batch() -> Collection[dist.ProcessGroup]:
    """An exception inside a batch leaves its group here, and its later collectives unlaunched."""
    return distributed_c10d._world.pg_coalesce_state.keys()


def live_groups() -> set[dist.ProcessGroup]:
    return set(distributed_c10d._world.pg_names)


def after_default_group(patch: Patch, observer: Callable[[], None]) -> None:
    """Call `observer()` as the default group is destroyed or aborted."""
    update = distributed_c10d._update_default_pg

    def observed(group: dist.ProcessGroup | None) -> None:
        update(group)
        if group is None:
            observer()

    patch.set(distributed_c10d, "_update_default_pg", observed)


def registration_of(group: dist.ProcessGroup) -> tuple[list[int], str, str] | None:
    """A group's members, its backend, and each device's, if torch has the group on its books."""
    world = distributed_c10d._world
    if group not in world.pg_map or group not in world.pg_group_ranks:
        return None
    backends = str(world.pg_map[group][0]), str(world.pg_backend_config.get(group))
    # torch keeps the members as it was given them, which may be as numpy's integers.
    return list(map(int, world.pg_group_ranks[group])), *backends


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


def default_device() -> torch.device | None:
    """What `torch.set_default_device` was last given. torch's own getter makes a tensor."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def unobserved() -> Any:
    """A context in which our own look at tensors does not reach a test's TorchFunctionMode."""
    return torch._C.DisableTorchFunction()


def print_options() -> dict[str, Any]:
    return vars(torch._tensor_str.PRINT_OPTS)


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


def has_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.convert_frame")
    return module is not None and bool(module.input_codes.seen)


def groups_of_mesh(mesh: Any) -> list[dist.ProcessGroup]:
    """Not by its own methods, which a test may have mocked."""
    names = getattr(mesh, "_dim_group_names", ())
    by_name = {name: group for group, name in distributed_c10d._world.pg_names.items()}
    return [by_name[name] for name in names if name in by_name]


def is_dtensor_loaded() -> bool:
    return "torch.distributed.tensor" in sys.modules


def sharding_caches() -> Iterator[Callable[[], None]]:
    """A function that clears each of DTensor's caches that is keyed by a mesh."""
    if not is_dtensor_loaded():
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


def forget_sharded_rng() -> None:
    module: Any = sys.modules.get("torch.distributed.tensor._random")
    if module is not None:
        module._rng_tracker = None


def log_of_failed_calls() -> object:
    return importlib.import_module("torch.distributed.c10d_logger")._c10d_logger


def backward_pass() -> int | None:
    """The id of the one that this thread works for."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward_pass(callback: Callable[[], None]) -> None:
    """From within one. Callbacks run in the order in which they were queued."""
    real_torch.autograd.Variable._execution_engine.queue_callback(callback)


def native_synchronizers(device_type: str) -> list[tuple[object, str]]:
    """Where `torch._C` has the functions that wait for a whole device: for any, then its own."""
    names = "_accelerator_synchronizeDevice", f"_{device_type}_synchronize"
    return [(real_torch._C, name) for name in names if hasattr(real_torch._C, name)]


def backend_config_of(group: dist.ProcessGroup) -> str:
    """With the names under which backends are registered, not those that they give themselves."""
    return str(distributed_c10d._world.pg_backend_config[group])


@functools.cache
def splits_only_for_its_own() -> bool:
    """Whether torch splits a group only for a new one that asks for the same backend."""
    return "requested_backend" in inspect.signature(distributed_c10d._get_split_source).parameters
