"""Has accelerate, and so transformers' Trainer, and Lightning join a world, and reads the result.

It imports none of them. A class or a method that a version lacks is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pytest_distparallel.internals import of_python
from pytest_distparallel.internals.of_collection import namespace_of
from pytest_distparallel.internals.originals import functools, gc, os, sys

ACCELERATE, LIGHTNING = "accelerate", "Lightning"
USE_CPU = "ACCELERATE_USE_CPU"
_TRUE = ("1", "y", "yes", "t", "true", "on")
# An Accelerator that is given one of these plugins sets its variable.
_PLUGINS = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
# Kept in the framework's own state, to be copied and put back with it. Pickles get a plain tuple.
_CHOICES = "_distparallel_choices"
# There too, if it was set up while no test was being checked, as at import.
_UNCHECKED = "_distparallel_unchecked"
# What answers for the world without passing through a constructor, a launch or a training loop.
_ACCELERATE_READS = ("num_processes", "process_index", "local_process_index", "device")
_LIGHTNING_READS = (
    *("world_size", "num_devices", "global_rank", "local_rank", "is_global_zero", "device"),
    *("all_reduce", "all_gather", "broadcast", "barrier"),
)


@dataclass(frozen=True)
class Setup:
    """How a framework has set itself up in this process."""

    framework: str
    processes: int
    device_type: str
    device_index: int | None
    # Whether the user asked for a process that works alone, and for this device.
    chose_one_process: bool = False
    chose_device: bool = False
    # Whether it was made in the process of which this rank is a fork.
    is_inherited: bool = False
    # One that accelerate was given and does not apply.
    dropped_plugin: str | None = None
    # How it would start processes of its own, in place of using the ranks.
    start_method: str | None = None


class Observer(Hashable, Protocol):
    # How many ranks this machine has, if they are on CPU.
    cpu_ranks: int | None
    is_checking: bool

    def check(self, read: Callable[[], Setup]) -> None:
        """A framework has been set up, or is being used."""


def _before_use(cls: Any, names: Iterable[str], check: Callable[[Any], None]) -> None:
    """Of those methods and properties that the class has."""

    def checked(function: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            check(owner)
            return function(owner, *arguments, **keywords)

        return call

    for name in vars(cls).keys() & names:
        member = getattr(cls, name)
        is_property = isinstance(member, property)
        setattr(cls, name, member.getter(checked(member.fget)) if is_property else checked(member))


def _as_property(name: str) -> property:
    """An attribute that stays in the instance's dictionary."""

    def read(owner: Any) -> Any:
        if name not in owner.__dict__:
            raise AttributeError(name)
        return owner.__dict__[name]

    return property(
        read,
        lambda owner, value: owner.__dict__.update({name: value}),
        lambda owner: owner.__dict__.pop(name),
    )


def _use_cpu() -> bool | None:
    value = os.environ.get(USE_CPU)
    return None if value is None else value.lower() in _TRUE


def _accelerate_choices(cpu: bool, is_on_cpu: bool) -> tuple[bool, bool]:
    # On an accelerator, "not the CPU" asks for nothing but the default.
    opts_out = is_on_cpu and _use_cpu() is False
    return opts_out, opts_out or cpu or "ACCELERATE_TORCH_DEVICE" in os.environ


def _accelerate_setup(is_on_cpu: bool) -> Setup:
    module = sys.modules["accelerate.state"]
    state, whole = module.PartialState._shared_state, module.AcceleratorState._shared_state
    choices = state.get(_CHOICES) or _accelerate_choices(state["_cpu"], is_on_cpu)
    dropped = None
    if whole and whole["distributed_type"].value not in _PLUGINS:
        given = (key for key in _PLUGINS if os.environ.get(f"ACCELERATE_USE_{key}") == "true")
        dropped = _PLUGINS.get(next(given, ""))
    return Setup(
        ACCELERATE,
        state["num_processes"],
        state["device"].type,
        state["device"].index,
        chose_one_process=choices[0],
        chose_device=choices[1],
        is_inherited=_CHOICES not in state,
        dropped_plugin=dropped,
    )


@functools.cache
def _watch_accelerate_reads(cls: Any, observer: Observer) -> None:
    module = sys.modules["accelerate.state"]

    def read() -> Setup:
        # An AcceleratorState reads these itself, before it has applied its plugin.
        return replace(_accelerate_setup(observer.cpu_ranks is not None), dropped_plugin=None)

    def check(_: object) -> None:
        __tracebackhide__ = True
        if _UNCHECKED in cls._shared_state:
            observer.check(read)

    for state in cls, module.AcceleratorState:
        for name in _ACCELERATE_READS:
            setattr(state, name, _as_property(name))
        _before_use(state, _ACCELERATE_READS, check)


def _watch_partial_state(cls: Any, observer: Observer) -> None:
    """accelerate makes one for nearly every call, so this also sees each use of an old state."""
    initialise = cls.__init__

    @functools.wraps(initialise)
    def joining(state: Any, cpu: bool = False, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        is_on_cpu = observer.cpu_ranks is not None
        is_new = not getattr(cls, "_shared_state", True)
        # Only an Accelerator heeds the variable, and it takes over any state that it finds.
        cpu = cpu or (is_new and bool(_use_cpu()))
        initialise(state, cpu, *arguments, **keywords)
        if is_new:
            vars(state)[_CHOICES] = _accelerate_choices(cpu, is_on_cpu)
            if not observer.is_checking:
                vars(state)[_UNCHECKED] = True
                _watch_accelerate_reads(cls, observer)
        observer.check(lambda: _accelerate_setup(is_on_cpu))

    cls.__init__ = joining


def _watch_accelerator_state(cls: Any, observer: Observer) -> None:
    initialise = cls.__init__

    @functools.wraps(initialise)
    def checked(*arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        initialise(*arguments, **keywords)
        observer.check(lambda: _accelerate_setup(observer.cpu_ranks is not None))

    cls.__init__ = checked


def _lightning_setup(owner: Any) -> Setup:
    strategy = owner.strategy
    chose_count, chose_device = vars(owner).get(_CHOICES, (False, False))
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
        is_inherited=_CHOICES not in vars(owner),
        # Only popen's launcher sees that the processes are there already.
        start_method=None if method == "popen" else method,
    )


@functools.cache
def _watch_lightning_reads(cls: Any, observer: Observer) -> None:
    def check(owner: Any) -> None:
        __tracebackhide__ = True
        if _UNCHECKED in owner.__dict__ or _CHOICES not in owner.__dict__:
            observer.check(lambda: _lightning_setup(owner))

    _before_use(cls, _LIGHTNING_READS, check)


def _watch_lightning(prefix: str, uses: tuple[str, ...], cls: Any, observer: Observer) -> None:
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
        if observer.cpu_ranks and not chose_type:
            keywords["accelerator"] = accelerator = "cpu"
        # "auto" takes every GPU, but only one CPU process.
        if observer.cpu_ranks and accelerator == "cpu" and devices == "auto":
            keywords["devices"] = observer.cpu_ranks
        chose_count = devices not in ("auto", -1, "-1") or strategy != "auto"
        vars(owner)[_CHOICES] = chose_count, chose_type or isinstance(devices, list)
        initialise(owner, *arguments, **keywords)
        if not observer.is_checking:
            vars(owner)[_UNCHECKED] = True
            _watch_lightning_reads(cls, observer)
        check(owner)

    def check(owner: Any) -> None:
        __tracebackhide__ = True
        observer.check(lambda: _lightning_setup(owner))

    cls.__init__ = joining
    _before_use(cls, uses, check)


_watch_trainer = functools.partial(
    _watch_lightning, "PL_{}_", ("fit", "validate", "test", "predict")
)
_watch_fabric = functools.partial(_watch_lightning, "LT_", ("launch", "setup", "setup_module"))
_Watch = Callable[[Any, Observer], None]
_OF_LIGHTNING: dict[tuple[str, str], _Watch] = {
    ("lightning.pytorch.trainer.trainer", "Trainer"): _watch_trainer,
    ("pytorch_lightning.trainer.trainer", "Trainer"): _watch_trainer,
    ("lightning.fabric.fabric", "Fabric"): _watch_fabric,
    ("lightning_fabric.fabric", "Fabric"): _watch_fabric,
}
_CLASSES: dict[tuple[str, str], _Watch] = {
    ("accelerate.state", "PartialState"): _watch_partial_state,
    ("accelerate.state", "AcceleratorState"): _watch_accelerator_state,
    **_OF_LIGHTNING,
}


def _loaded(module: str, name: str) -> Any:
    return namespace_of(sys.modules.get(module)).get(name)


def watch(observer: Observer, hide_from_compiler: Callable[[Any], None]) -> None:
    """Patch the classes that are there, and each of the others as its module loads."""
    modules = {module for module, _ in _CLASSES}
    awaited = {key for key in _CLASSES if key[0] in sys.modules}

    def begin(module: str) -> None:
        if module in modules:
            awaited.update(key for key in _CLASSES if key[0] == module)

    def end() -> None:
        for key in tuple(awaited):
            if cls := _loaded(*key):
                awaited.discard(key)
                _CLASSES[key](cls, observer)

    end()
    # The process of which this one is a fork may have set them up.
    for cls in filter(None, (_loaded(*key) for key in _OF_LIGHTNING)):
        _watch_lightning_reads(cls, observer)
    partial_state = _loaded("accelerate.state", "PartialState")
    if getattr(partial_state, "_shared_state", None):
        partial_state._shared_state[_UNCHECKED] = True
        _watch_accelerate_reads(partial_state, observer)
    hide_from_compiler(begin)
    hide_from_compiler(end)
    of_python.watch_imports(begin, end)


def is_lightning_set_up() -> bool:
    """Whether this process has a Trainer or a Fabric."""
    classes = tuple(filter(None, (_loaded(*key) for key in _OF_LIGHTNING)))
    kinds = set(map(type, gc.get_objects())) if classes else ()
    return any(issubclass(kind, classes) for kind in kinds)
