"""Private names of torch."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch as real_torch
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d

from pytest_distparallel.compat.originals import ctypes, functools, sys
from pytest_distparallel.compat.torch_originals import dist, torch

# The function in which a thread sits while the autograd engine works for it.
BACKWARD_FUNCTION = "_engine_run_backward"
COMPILER_MODULE = "torch._dynamo"
# Where the public functions of torch.distributed are, and all that lies between them and a caller.
API_MODULE = "torch.distributed.distributed_c10d"
API_WRAPPERS = (API_MODULE, "torch.distributed.c10d_logger", "typing_extensions")
OPERATOR_MODULE = "torch._ops"
_BACKWARD_CODE = getattr(
    getattr(real_torch.autograd.graph, BACKWARD_FUNCTION, None), "__code__", None
)


def is_backward(code: CodeType) -> bool:
    return code is _BACKWARD_CODE


def recomputes(frame: FrameType) -> bool:
    """In a backward pass: whether it is a checkpoint's, of the kind that may stop early."""
    module: Any = sys.modules.get("torch.utils.checkpoint")
    is_its_own = module is not None and frame.f_globals is vars(module)
    return is_its_own and frame.f_code is not module.CheckpointFunction.backward.__code__


def is_in_backward_pass() -> bool:
    """Whether this thread is working for the autograd engine."""
    return torch._C._current_graph_task_id() != -1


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


class GroupRequest(NamedTuple):
    """Some arguments of `_new_process_group_helper`, under their names there."""

    group_name: str
    # Empty for a default group.
    global_ranks_in_group: Sequence[int]
    group_rank: int | None
    group_size: int
    backend: str
    backend_options: object
    timeout: timedelta | None


def intercept_group_creation(observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, request)` for each new group."""
    create = distributed_c10d._new_process_group_helper
    signature = inspect.signature(create)
    # Now, before a test can mock what it calls.
    _splits_only_for_its_own()

    @functools.wraps(create)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        proceed = functools.partial(create, *arguments, **keywords)
        return observer(proceed, GroupRequest(*map(given.get, GroupRequest._fields)))  # type: ignore[arg-type]

    distributed_c10d._new_process_group_helper = observed


def intercept_backend_start(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Make every backend of the class with this name, and so its threads, inside `context()`."""
    backend = getattr(distributed_c10d, name, None)
    if backend is None:
        return
    construct = backend.__init__

    @functools.wraps(construct)
    def observed(*arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        with context():
            construct(*arguments, **keywords)

    backend.__init__ = observed


def intercept_group_split(observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, parent, ...)` for each split, as a bound world makes for a mesh."""
    # torch 2.8 splits in Python, with no one call to watch.
    if hasattr(dist.ProcessGroup, "split_group"):
        intercept_method(dist.ProcessGroup, "split_group", observer)


def splits_default_group(request: GroupRequest, is_member: bool) -> bool:
    """Whether this rank makes a new group by splitting the default one, which takes all ranks."""
    world = dist.group.WORLD
    if world is None or world.bound_device_id is None:
        return False
    # Not by asking torch's `_get_split_source`, which calls functions that a test may have mocked.
    device_type = world.bound_device_id.type
    parent = backend_of(world, device_type)
    # gloo can be split by `split_group` alone.
    can_split = hasattr(getattr(parent, "wrapped_pg", parent), "perform_nocolor_split")
    if not (parent.supports_splitting and can_split):
        return False
    # Backends go by the names under which they are registered, not by those they give themselves.
    pairs = distributed_c10d._world.pg_backend_config[world].split(",")
    pair = next(pair for pair in pairs if pair.startswith(f"{device_type}:"))
    spellings = {pair, pair.partition(":")[2], dist.Backend.UNDEFINED}
    is_same = not spellings.isdisjoint(request.backend.split(","))
    if _splits_only_for_its_own():
        return is_same and not getattr(request.backend_options, "lazy_init", False)
    # An older torch has those who stay out of a group split whatever its backend is.
    return is_same or not is_member


@functools.cache
def _splits_only_for_its_own() -> bool:
    """Whether torch splits a group only for a new one that asks for the same backend."""
    return "requested_backend" in inspect.signature(distributed_c10d._get_split_source).parameters


def intercept_batches(start: Callable[..., Any], end: Callable[..., Any]) -> None:
    """Call `start(proceed, group, ...)` as a backend is to hold its calls back, and `end` after."""
    intercept_method(dist.ProcessGroup, "_start_coalescing", start)
    intercept_method(dist.ProcessGroup, "_end_coalescing", end)


def intercept_wait(observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, work, timeout)` for each wait. The timeout may be left out."""
    intercept_method(dist.Work, "wait", observer)


def intercept_futures(observer: Callable[[Callable[[], Any], dist.Work], Any]) -> None:
    """Call `observer(proceed, work)` when a work is asked for a future."""
    for name in ("get_future", "get_future_result"):
        intercept_method(dist.Work, name, observer)


def intercept_method(owner: type, name: str, observer: Callable[..., Any]) -> None:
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
        return observer(call, self, *arguments, *keywords.values())

    hide_from_compiler(observed)
    setattr(owner, name, observed)


def address_of(work: dist.Work) -> int:
    """What tells a work from all others that are alive, without keeping it or its tensors so.

    Each trip from C++ makes a new Python object for it, unless the last one is still alive.
    pybind11 puts the address of the C++ object right after that object's header.
    """
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value


def groups_in_a_batch() -> Collection[dist.ProcessGroup]:
    """An exception inside a batch leaves its group here, and its later collectives unlaunched."""
    return distributed_c10d._world.pg_coalesce_state.keys()


def set_default_group_timeout(timeout: timedelta) -> None:
    """New groups do not inherit the default group's timeout, and NCCL's own is 10 minutes."""
    distributed_c10d._get_default_timeout = lambda *_, **__: timeout


def intercept_rendezvous(store_at: Callable[[int, int], dist.Store | None]) -> None:
    """Let `store_at(port, world_size)` supply the store for an env:// or tcp:// initialisation."""
    module: Any = importlib.import_module("torch.distributed.rendezvous")
    create = module._create_c10d_store
    names = list(inspect.signature(create).parameters)
    if "port" not in names:
        # Somebody's wrapper, which passes them on.
        names = ["hostname", "port", "rank", "world_size"]

    def create_or_reuse(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False), **keywords)
        store = store_at(given.get("port", 0), given.get("world_size", 0))
        return create(*arguments, **keywords) if store is None else store

    module._create_c10d_store = create_or_reuse


def mute_call_log() -> None:
    """torch logs each failed call for nobody; pytest would capture it as noise on every peer."""
    importlib.import_module("torch.distributed.c10d_logger")._c10d_logger.disabled = True


def live_groups() -> set[dist.ProcessGroup]:
    return set(distributed_c10d._world.pg_names)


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


def watch_meshes(observer: Callable[[Any], None]) -> None:
    """Call `observer(mesh)` for each that has made its groups, or has been made from groups."""
    mesh: Any = importlib.import_module("torch.distributed.device_mesh").DeviceMesh
    initialise, from_group = mesh.__init__, mesh.from_group

    @functools.wraps(initialise)
    def initialised(self: object, /, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        initialise(self, *arguments, **keywords)
        if keywords.get("_init_backend", True):
            observer(self)

    @functools.wraps(from_group)
    def made(*arguments: Any, **keywords: Any) -> object:
        __tracebackhide__ = True
        observer(result := from_group(*arguments, **keywords))
        return result

    mesh.__init__, mesh.from_group = initialised, staticmethod(made)


def groups_of_mesh(mesh: Any) -> list[dist.ProcessGroup]:
    """Not by its own methods, which a test may have mocked."""
    names = getattr(mesh, "_dim_group_names", ())
    by_name = {name: group for group, name in distributed_c10d._world.pg_names.items()}
    return [by_name[name] for name in names if name in by_name]
