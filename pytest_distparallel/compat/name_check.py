"""The private names that each feature relies on, and the check that finds one which has moved.

A name that is only used where it exists is not listed. tests/compat keeps the list in step.

The check imports nothing, since DTensor alone would take seconds: a name in a module that is not
loaded is looked for in that module's source.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def installed(library: str) -> str:
    if library == "Python":
        return platform.python_version()
    return str(importlib.import_module(library).__version__)


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def is_newer_than_tested(library: str, version: str) -> bool:
    return _release(version) > _release(NEWEST_TESTED[library])


def needed_names(feature: Feature) -> list[Name]:
    return [n for n in feature.names if _release(installed(n.library)) >= _release(n.since)]


@functools.cache
def problems(feature: Feature) -> list[str]:
    """A line for each name that is missing or has changed, with the way round."""
    faults = ((name, fault_of(name)) for name in needed_names(feature))
    return [_line(feature, name, fault) for name, fault in faults if fault]


def require(feature: Feature, error: Callable[[str], Exception]) -> None:
    if found := problems(feature):
        raise error(found[0])


def _line(feature: Feature, name: Name, fault: str) -> str:
    library, version = name.library, installed(name.library)
    effect = f"so {feature.fallback}" if feature.fallback else f"and is needed for {feature.title}"
    remedy = f"use an unpatched {library} {NEWEST_TESTED[library]} or older"
    if is_newer_than_tested(library, version):
        remedy = f"use {library} {NEWEST_TESTED[library]}, or upgrade pytest-distparallel"
    ways = ", or ".join(filter(None, [feature.way_round, remedy]))
    return f"{name} {fault} in {library} {version}, {effect}: {ways}"


def fault_of(name: Name) -> str | None:
    module = sys.modules.get(name.module)
    if module is None or name.is_of_instances:
        return None if _is_in_source(name) else "is missing"
    try:
        found = functools.reduce(getattr, name.path.split("."), module)
    except AttributeError:
        return "is missing"
    if name.arguments is None and not name.parameters:
        return None
    if not callable(found):
        return "is not a function"
    try:
        signature = inspect.signature(found)
    except ValueError:
        return _fault_of_native(found, name)
    return None if _fits(signature, name) else f"takes ({', '.join(signature.parameters)})"


def _fault_of_native(function: object, name: Name) -> str | None:
    """pybind11 writes a signature into the docstring. Other native functions tell nothing."""
    if not (match := re.match(r"\w+\(([^*\n]*)\) -> ", function.__doc__ or "")):
        return None
    listed = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", match[1])
    required = sum(" = " not in rest for _, rest in listed)
    fits = name.arguments is not None and required <= name.arguments <= len(listed)
    return None if fits else f"takes ({', '.join(parameter for parameter, _ in listed)})"


def _fits(signature: inspect.Signature, name: Name) -> bool:
    if name.arguments is None:
        return set(name.parameters) <= signature.parameters.keys()
    named = {*name.parameters, *(signature.parameters.keys() & set(name.optional_parameters))}
    try:
        signature.bind(*[None] * name.arguments, **dict.fromkeys(named))
    except TypeError:
        return False
    return True


def _is_in_source(name: Name) -> bool:
    source = _source_of(name.module)
    # functools gives a cached function this method.
    parts = name.path.removesuffix(".cache_clear").split(".")
    return source is None or all(_has_word(source, part) for part in parts)


def _has_word(text: str, word: str) -> bool:
    # A pattern that begins with its literal is searched for far more quickly.
    return re.search(rf"{word}\b(?<!\w{word})", text) is not None


@functools.cache
def _source_of(module: str) -> str | None:
    """Empty if there is no such module, and None if its library comes with no source."""
    root, *parts = module.split(".")
    spec: Any = importlib.util.find_spec(root)
    if not (spec.origin or "").endswith(".py"):
        return None
    path = Path(spec.origin).parent.joinpath(*parts)
    files = [path.with_suffix(".py"), path / "__init__.py"] if parts else [Path(spec.origin)]
    return next((file.read_text("utf-8") for file in files if file.is_file()), "")


# The newest release of each that the project's tests have passed on.
NEWEST_TESTED = {"torch": "2.16", "pytest": "9.2", "Python": "3.15"}


@dataclass(frozen=True)
class Name:
    module: str
    # Within the module, such as "Work._source_rank/1".
    path: str
    # The release of its library from which it is needed.
    since: str = "0"
    # Only instances have it, so it is looked for in the module's source.
    is_of_instances: bool = False
    # For a function that we call, how many arguments we give it by position.
    arguments: int | None = None
    # The parameters that we know by name, and those that only some releases have.
    parameters: Sequence[str] = ()
    optional_parameters: Sequence[str] = ()

    @property
    def library(self) -> str:
        root = self.module.partition(".")[0]
        return {"torch": "torch", "_pytest": "pytest", "pluggy": "pytest"}.get(root, "Python")

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"


@dataclass(frozen=True, eq=False)
class Feature:
    title: str
    # How to do without it, if that is up to the user.
    way_round: str | None
    names: Sequence[Name]
    # What a run does without it, if it need not stop.
    fallback: str | None = None


def _in(module: str, paths: str, since: str = "0") -> list[Name]:
    """`name/2` is a function that we call with two arguments."""
    parts = (path.partition("/") for path in paths.split())
    return [Name(module, path, since, arguments=int(n) if n else None) for path, _, n in parts]


def _on_instances(module: str, attributes: str, since: str = "0") -> list[Name]:
    return [Name(module, attribute, since, True) for attribute in attributes.split()]


_C10D = "torch.distributed.distributed_c10d"
_FLAT = "torch.distributed.fsdp._flat_param"
_HARNESS = "torch.testing._internal.common_distributed"
_SPLIT_SOURCE = Name(
    _C10D, "_get_split_source", arguments=1, optional_parameters=["requested_backend"]
)

RANKS = Feature(
    "running tests on ranks",
    None,
    [
        *_in("torch", "_GLOBAL_DEVICE_CONTEXT _tensor_str.PRINT_OPTS library.Library._destroy"),
        *_in("torch", "_ops.OpOverload.redispatch"),
        *_on_instances("torch._ops", "_schema"),
        *_in("torch._C", "_current_graph_task_id/0 _DisableTorchDispatch DisableTorchFunction"),
        *_in("torch._C", "_len_torch_dispatch_stack/0 _len_torch_function_stack/0"),
        *_in("torch._C", "_dispatch_get_all_op_names/0 _dispatch_keyset_full_after/1"),
        *_in("torch._C", "DispatchKey.BackendSelect"),
        *_in("torch._C._dynamo.eval_frame", "_FrameAction _FrameExecStrategy"),
        *_in("torch._C._dynamo.eval_frame", "set_code_exec_strategy/2"),
        *_in("torch._dynamo.convert_frame", "input_codes.seen"),
        *_in("torch.utils._python_dispatch", "TorchDispatchMode"),
        *_in("torch.distributed._composable_state", "_module_state_mapping _get_module_state/1"),
        *_in("torch.distributed.device_mesh", "_mesh_resources.mesh_stack"),
        *_in(_C10D, "_world.pg_map _world.pg_names _world.pg_group_ranks _world.group_count"),
        *_in(_C10D, "_world.pg_backend_config _world.pg_coalesce_state"),
        *_in(_C10D, "ProcessGroup._get_backend/2 ProcessGroup.unbox/1"),
        *_in("torch.distributed.rendezvous", "_create_c10d_store"),
        Name("_pytest.runner", "runtestprotocol", arguments=1, parameters=["nextitem"]),
        *_in("_pytest.config", "Config._ensure_unconfigure/1"),
        *_in("_pytest.junitxml", "xml_key"),
        *_in("_pytest.unittest", "TestCaseFunction.addUnexpectedSuccess"),
        *_in("_pytest.runner", "SetupState.teardown_exact/2"),
        *_in("_pytest.skipping", "evaluate_skip_marks/1"),
        *_in("_pytest.skipping", "evaluate_xfail_marks/1"),
        *_in("_pytest.warnings", "catch_warnings_for_item/4"),
        Name("_pytest.logging", "catching_logs", arguments=1, parameters=["level"]),
        *_in("pluggy", "HookCaller._remove_plugin/2 HookCaller._add_hookimpl/2"),
        *_on_instances("_pytest.capture", "_global_capturing _method"),
        *_on_instances("_pytest._io.terminalwriter", "_file"),
        *_on_instances("_pytest.logging", "_when"),
        *_on_instances("_pytest.python", "_calls _idlist _request"),
        *_in("_signal", "signal getsignal"),
        *_on_instances("_pytest.runner", "_setupstate"),
        *_on_instances("_pytest.tmpdir", "_basetemp _given_basetemp"),
        *_in("atexit", "_clear _run_exitfuncs/0"),
        *_in("importlib._bootstrap", "_ModuleLockManager"),
        *_in("importlib._bootstrap", "_HierarchicalLockManager", since="3.15"),
        *_in("multiprocessing.util", "_exit_function"),
        *_in("multiprocessing.resource_tracker", "_resource_tracker._fd _resource_tracker._pid"),
        *_in("os", "environb._data"),
        *_in("random", "_urandom"),
        *_in("subprocess", "_args_from_interpreter_flags/0"),
        *_in("sys", "_current_exceptions _xoptions"),
        *_in("warnings", "_processoptions/1"),
        *_in("weakref", "finalize._registry finalize._registered_with_atexit"),
        *_in("threading", "_active _DummyThread _shutdown/0"),
    ],
)
CHECKS = Feature(
    "the checks",
    "pass --dist-checks=off",
    [
        Name(
            _C10D,
            "_new_process_group_helper",
            parameters=[
                *("group_name", "global_ranks_in_group", "group_rank", "group_size"),
                *("backend", "backend_options", "timeout", "store", "group_desc"),
            ],
        ),
        _SPLIT_SOURCE,
        *_in(_C10D, "_get_default_timeout _update_default_pg/1"),
        *_in(_C10D, "ProcessGroup._start_coalescing ProcessGroup._end_coalescing"),
        *_in(_C10D, "ProcessGroup.split_group", since="2.9"),
        *_in(_C10D, "Work.unbox/1 Work._source_rank/1 Work.get_future_result"),
        *_in("torch._C._distributed_c10d", "Backend.Options._timeout"),
        *_in(_C10D, "Work.wait Work.get_future Store.get Store.multi_get Store.wait Store.set"),
        *_in(_C10D, "Store.multi_set Store.add Store.append Store.compare_set Store.queue_push"),
        *_in("torch._C", "Future.wait Future.then Future.add_done_callback"),
        *_in("torch", "ops.c10d.allreduce_ ops._c10d_functional.wait_tensor"),
        *_in("torch.distributed.c10d_logger", "_c10d_logger"),
        *_in("torch", "autograd._engine_run_backward autograd.Variable._execution_engine"),
        *_in("torch._C", "_collect_all/1 _current_autograd_node/0"),
        *_in("torch.distributed.rpc.api", "_is_current_rpc_agent_set/0"),
        *_in(
            "torch._C", "_has_storage/1 _storage_address/1 _dispatch_keys/1 _parse_dispatch_key/1"
        ),
        *_in("torch._C", "_dispatch_tls_set_dispatch_key_included/2 _ExcludeDispatchKeyGuard"),
        *_in("torch._C", "_get_schema/2 _dispatch_get_registrations_for_dispatch_key/1"),
        *_in("torch._C", "DispatchKey.PythonTLSSnapshot"),
        *_in("torch._C", "_get_dispatch_mode/1 _TorchDispatchModeKey.FAKE"),
        *_in("torch._C", "_InferenceMode _should_allow_numbers_as_tensors/1"),
        *_in("torch._C", "Future.done Future.value wait _accelerator_synchronizeDevice"),
        *_in("torch._C", "_DispatchOperatorHandle.redispatch_boxed _autograd._profiler_enabled"),
        *_in("torch", "distributed._register_comm_hook distributed.Work.is_completed"),
        *_in("torch", "_ops._compute_keyset autograd.graph._engine_run_backward"),
        *_on_instances("torch._ops", "_op_dk _handle"),
        *_on_instances("torch._dynamo.eval_frame", "_TorchDynamoContext enter_exit_hooks"),
    ],
)
FSDP = Feature(
    "the check of FSDP's modules",
    None,
    [
        *_in("torch", "nn.Module._call_impl"),
        *_on_instances("torch.distributed.fsdp._fully_shard._fsdp_param_group", "_module_fqn"),
        *_on_instances("torch.distributed.fsdp._fully_shard._fsdp_state", "_state_ctx all_states"),
        *_on_instances("torch.distributed.fsdp._fully_shard._fsdp_state", "_modules"),
        *_on_instances("torch.distributed.fsdp._runtime_utils", "_exec_order_data"),
        *_on_instances("torch.distributed.fsdp._flat_param", "_fqns"),
    ],
    fallback="FSDP's modules are not compared",
)
DTENSOR = Feature(
    "clearing DTensor's caches",
    None,
    [
        *_in("torch.distributed.tensor._api", "DTensor._op_dispatcher"),
        *_on_instances("torch.distributed.tensor._dispatch", "sharding_propagator"),
        *_on_instances("torch.distributed.tensor._sharding_prop", "propagate_op_sharding cache"),
        *_in("torch.distributed.tensor._redistribute", "_gen_transform_infos.cache_clear"),
        *_in(
            "torch.distributed.tensor._redistribute", "clear_redistribute_planner_cache/0", "2.10"
        ),
        *_in("torch._C", "_clear_DTensor_sharding_propagator_cache/0", since="2.10"),
        *_in("torch.distributed.tensor._ops._mask_buffer", "MaskBuffer.materialize_mask", "2.11"),
        *_on_instances("torch.distributed.tensor._ops._mask_buffer", "refcount", since="2.11"),
        *_in("torch.distributed.tensor._random", "_rng_tracker"),
    ],
    fallback="ranks that have imported DTensor are replaced after each test",
)
PARITY = Feature(
    "parity",
    None,
    [
        *_in("torch._decomp", "decomposition_table"),
        *_in("torch._higher_order_ops.flex_attention", "math_attention"),
        *_in("torch._library.custom_ops", "CustomOpDef"),
        *_in("torch", "Tensor._base"),
        *_on_instances(_FLAT, "_param_infos _params _shapes _shard_param_infos _training_state"),
        *_on_instances("torch.distributed.fsdp._init_utils", "_handle"),
        *_in("torch.utils._python_dispatch", "_disable_current_modes/0"),
    ],
)
ADOPTION = Feature(
    "adopting other harnesses' tests",
    "leave out --dist-adopt",
    [
        *_in(_HARNESS, "get_timeout/1 TEST_SKIPS MultiProcessTestCase._current_test_name"),
        *_in(_HARNESS, "MultiProcessTestCase.destroy_pg_upon_exit"),
        *_in(_HARNESS, "MultiProcessTestCase._start_processes/2"),
        *_in(_HARNESS, "MultiProcessTestCase._join_processes/2"),
        *_in(_HARNESS, "MultiProcessTestCase._run/4"),
        *_in(_HARNESS, "MultiProcessTestCase.run_test/3"),
        *_in(_HARNESS, "MultiProcContinuousTest._spawn_processes/1", "2.9"),
        *_in(_HARNESS, "MultiProcContinuousTest._init_pg/3", "2.9"),
        *_in(_HARNESS, "MultiProcContinuousTest._run_test_given_id/1", "2.9"),
        *_on_instances(_HARNESS, "_processes_spawned", since="2.9"),
        *_in("torch.testing._internal.common_utils", "set_rng_seed/1 SEED"),
        *_in("multiprocessing.process", "BaseProcess._bootstrap"),
        *_on_instances("multiprocessing.process", "_config _target"),
    ],
)
SIM = Feature(
    "the simulated device",
    "pass --dist-device=cpu",
    [
        _SPLIT_SOURCE,
        *_in("torch", "_register_device_module/2"),
        *_in("torch._C", "_get_privateuse1_backend_name/0"),
        *_in(_C10D, "Backend.backend_capability ProcessGroup._device_types"),
        *_in(_C10D, "ProcessGroup._register_backend ProcessGroup._set_default_backend/2"),
    ],
)
POSING = Feature(
    "sim:cuda and sim:xpu",
    "pass --dist-device=sim",
    [
        *_in("torch._C", "_accelerator_getAccelerator _accelerator_setDeviceIndex", "2.13"),
        *_in("torch._C", "_accelerator_getStream _accelerator_setStream", "2.13"),
        *_in("torch._C", "_accelerator_synchronizeDevice _accelerator_emptyCache", "2.13"),
        *_in("torch._C", "_accelerator_getDeviceStats _accelerator_getMemoryInfo", "2.13"),
        *_in("torch._C", "_accelerator_resetPeakStats _accelerator_resetAccumulatedStats", "2.13"),
        *_in("torch._C", "_DisableTorchDispatch _distributed_c10d._SymmetricMemory", "2.13"),
        # We set these, and torch would go round us if it had renamed one.
        *_in("torch.cuda", "_exchange_device _maybe_exchange_device _is_in_bad_fork", "2.13"),
        *_in("torch.cuda", "_device_count_nvml _get_pynvml_handler _cudart", "2.13"),
        *_in("torch.xpu", "_exchange_device _maybe_exchange_device _is_in_bad_fork", "2.13"),
        *_in("torch.xpu", "_device_count_zes _import_pyzes", "2.13"),
        *_in("torch.distributed.distributed_c10d", "_NCCL_AVAILABLE _XCCL_AVAILABLE", "2.13"),
        *_in("torch.utils.cpp_extension", "_jit_compile", "2.13"),
        *_in("multiprocessing.queues", "Queue._on_queue_feeder_error"),
        *_on_instances("threading", "_args"),
    ],
)
FEATURES = (RANKS, CHECKS, FSDP, DTENSOR, PARITY, ADOPTION, SIM, POSING)
