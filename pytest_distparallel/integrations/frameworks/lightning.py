"""Has Lightning's Trainer and Fabric join the world, and reads the result."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from pytest_distparallel.compat.interception import once_imported
from pytest_distparallel.compat.originals import functools, gc, os, sys
from pytest_distparallel.compat.private_python import namespace_of
from pytest_distparallel.compat.private_torch import hide_from_compiler
from pytest_distparallel.integrations.frameworks.mismatch import LIGHTNING, Setup
from pytest_distparallel.integrations.frameworks.observer import (
    OBSERVER,
    PATCH,
    SETUP,
    before_use,
    check_record,
    record,
)

_LIGHTNING_READS = (
    *("strategy", "world_size", "global_rank", "local_rank", "is_global_zero", "device"),
    *("all_reduce", "all_gather", "broadcast", "barrier"),
)


def _read_lightning(
    owner: Any, chose_count: bool = False, chose_device: bool = False, is_inherited: bool = False
) -> Setup:
    strategy = owner.strategy
    # Fabric's `world_size` is 1 until its launch.
    is_parallel = hasattr(strategy, "num_processes")
    processes = strategy.num_nodes * strategy.num_processes if is_parallel else strategy.world_size
    method = getattr(strategy, "_start_method", "popen")
    try:
        device = strategy.root_device
    except IndexError:
        # It has fewer devices than the machine has ranks.
        device = strategy.parallel_devices[0]
    return Setup(
        LIGHTNING,
        processes,
        device.type,
        device.index,
        chose_one_process=chose_count and not is_parallel,
        chose_device=chose_device,
        is_inherited=is_inherited,
        # Only popen's launcher sees that the processes are there already.
        start_method=None if method == "popen" else method,
    )


def _check_lightning(owner: Any) -> None:
    __tracebackhide__ = True
    state = owner.__dict__
    # A stand-in that skips the constructor has no connector, and is in no world.
    if SETUP not in state and ("_connector" in state or "_accelerator_connector" in state):
        record(state, lambda: _read_lightning(owner, is_inherited=True))
    check_record(state)


@functools.cache
def _watch_lightning_reads(cls: Any) -> None:
    before_use(cls, _LIGHTNING_READS, _check_lightning)


def _watch_lightning(prefix: str, uses: tuple[str, ...], cls: Any) -> None:
    """Variables with this prefix stand in for the arguments of a Trainer or a Fabric."""
    initialise = cls.__init__

    @functools.wraps(initialise)
    def joining(owner: Any, /, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True

        def given(name: str) -> Any:
            value = keywords.get(name, "auto")
            variable = (prefix.format(type(owner).__name__) + name).upper()
            return value if value != "auto" else os.environ.get(variable) or value

        accelerator, strategy, devices = map(given, ("accelerator", "strategy", "devices"))
        parts = getattr(strategy, "__dict__", {})
        is_placed = any(map(parts.get, ("_accelerator", "_root_device", "parallel_devices")))
        chose_type = is_placed or accelerator != "auto" or strategy == "single_device"
        if OBSERVER.cpu_ranks and not chose_type:
            keywords["accelerator"] = accelerator = "cpu"
        # "auto" takes every GPU, but only one CPU process.
        if OBSERVER.cpu_ranks and accelerator == "cpu" and devices == "auto":
            keywords["devices"] = OBSERVER.cpu_ranks
        vars(owner)[SETUP] = ()
        initialise(owner, *arguments, **keywords)
        chose_count = devices not in ("auto", -1, "-1") or strategy != "auto"
        chose_device = chose_type or isinstance(devices, list)
        record(vars(owner), lambda: _read_lightning(owner, chose_count, chose_device))
        if not OBSERVER.is_checking:
            _watch_lightning_reads(cls)
        _check_lightning(owner)

    PATCH.set(cls, "__init__", joining)
    before_use(cls, uses, _check_lightning)


_watch_trainer = functools.partial(
    _watch_lightning, "PL_{}_", ("fit", "validate", "test", "predict")
)
_watch_fabric = functools.partial(_watch_lightning, "LT_", ("launch", "setup", "setup_module"))
_CLASSES = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def _loaded_classes() -> tuple[type, ...]:
    found = (namespace_of(sys.modules.get(module)).get(name) for module, name in _CLASSES.items())
    return tuple(filter(None, found))


def _patch_lightning(name: str, module: ModuleType) -> None:
    if cls := namespace_of(module).get(name):
        (_watch_trainer if name == "Trainer" else _watch_fabric)(cls)


def watch_lightning() -> None:
    hide_from_compiler(_patch_lightning)
    for module, name in _CLASSES.items():
        once_imported(module, functools.partial(_patch_lightning, name))
    # The process of which this one is a fork may have set one up.
    for cls in _loaded_classes():
        _watch_lightning_reads(cls)


def is_lightning_set_up() -> bool:
    """Whether this process has a Trainer or a Fabric."""
    classes = _loaded_classes()
    kinds = set(map(type, gc.get_objects())) if classes else ()
    return any(issubclass(kind, classes) for kind in kinds)
