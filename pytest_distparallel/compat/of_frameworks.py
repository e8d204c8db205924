"""Has accelerate, and so transformers' Trainer, and Lightning join a world, and reads the result.

It imports none of them. A class or a method that a version lacks is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol

from pytest_distparallel.compat import interception
from pytest_distparallel.compat.originals import functools, gc, os, sys
from pytest_distparallel.compat.private_python import namespace_of

ACCELERATE, LIGHTNING = "accelerate", "Lightning"
USE_CPU = "ACCELERATE_USE_CPU"
_TRUE = ("1", "y", "yes", "t", "true", "on")
# An Accelerator that is given one of these plugins sets its variable.
_PLUGINS = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
# The `Setup` as it was made, since a test may mock it later. Kept in the framework's own state, to
# be copied and put back with it, and as a plain tuple for pickles. Empty while there is none.
# For a version that cannot be read, it is the error's text.
_SETUP = "_distparallel_setup"
# What answers for the world without passing through a constructor, a launch or a training loop.
_ACCELERATE_READS = ("num_processes", "process_index", "local_process_index", "device")
_LIGHTNING_READS = (
    *("strategy", "world_size", "global_rank", "local_rank", "is_global_zero", "device"),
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


class Observer(Protocol):
    # How many ranks this machine has, if they are on CPU.
    cpu_ranks: int | None
    is_checking: bool

    def check(self, read: Callable[[], Setup]) -> None:
        """A framework has been set up, or is being used."""


# torch.compile traces the patches, and cannot take such an object from a closure.
_observer: Observer


def _record(state: dict[str, Any], read: Callable[[], Setup]) -> None:
    state[_SETUP] = ()
    try:
        state[_SETUP] = astuple(read())
    except Exception as error:
        state[_SETUP] = repr(error)


def _restored(recorded: tuple[Any, ...] | str) -> Setup:
    if isinstance(recorded, str):
        raise LookupError(recorded)
    return Setup(*recorded)


def _check_record(state: dict[str, Any]) -> None:
    __tracebackhide__ = True
    if recorded := state.get(_SETUP):
        _observer.check(lambda: _restored(recorded))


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


def _read_accelerate(state: dict[str, Any], cpu: bool, is_inherited: bool = False) -> Setup:
    # On an accelerator, "not the CPU" asks for nothing but the default.
    opts_out = _observer.cpu_ranks is not None and _use_cpu() is False
    return Setup(
        ACCELERATE,
        state["num_processes"],
        state["device"].type,
        state["device"].index,
        chose_one_process=opts_out,
        chose_device=opts_out or cpu or "ACCELERATE_TORCH_DEVICE" in os.environ,
        is_inherited=is_inherited,
    )


def _dropped_plugin() -> str | None:
    whole = sys.modules["accelerate.state"].AcceleratorState._shared_state
    if not whole or whole["distributed_type"].value in _PLUGINS:
        return None
    given = (key for key in _PLUGINS if os.environ.get(f"ACCELERATE_USE_{key}") == "true")
    return _PLUGINS.get(next(given, ""))


def _check_accelerate(state: Any) -> None:
    __tracebackhide__ = True
    if recorded := state.__dict__.get(_SETUP):
        _observer.check(lambda: replace(_restored(recorded), dropped_plugin=_dropped_plugin()))


@functools.cache
def _watch_accelerate_reads(partial_state: Any) -> None:
    # No check of plugins here: an AcceleratorState reads these before it has applied its own.
    for cls in partial_state, sys.modules["accelerate.state"].AcceleratorState:
        for name in _ACCELERATE_READS:
            setattr(cls, name, _as_property(name))
        _before_use(cls, _ACCELERATE_READS, lambda state: _check_record(state.__dict__))


def _watch_partial_state(cls: Any) -> None:
    """accelerate makes one for nearly every call, so this also sees each use of an old state."""
    initialise = cls.__init__

    @functools.wraps(initialise)
    def joining(state: Any, cpu: bool = False, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        is_new = not getattr(cls, "_shared_state", True)
        # Only an Accelerator heeds the variable, and it takes over any state that it finds.
        cpu = cpu or (is_new and bool(_use_cpu()))
        initialise(state, cpu, *arguments, **keywords)
        if is_new:
            _record(vars(state), lambda: _read_accelerate(vars(state), cpu))
            if not _observer.is_checking:
                _watch_accelerate_reads(cls)
        _check_accelerate(state)

    cls.__init__ = joining


def _watch_accelerator_state(cls: Any) -> None:
    """It starts as a copy of the partial state."""
    initialise = cls.__init__

    @functools.wraps(initialise)
    def checked(state: Any, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        initialise(state, *arguments, **keywords)
        _check_accelerate(state)

    cls.__init__ = checked


def _take_over_accelerate() -> None:
    partial_state = _loaded("accelerate.state", "PartialState")
    if not getattr(partial_state, "_shared_state", None):
        return
    whole = sys.modules["accelerate.state"].AcceleratorState._shared_state
    for state in filter(None, (partial_state._shared_state, whole)):
        _record(state, functools.partial(_read_accelerate, state, state.get("_cpu", False), True))
    _watch_accelerate_reads(partial_state)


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
    if _SETUP not in state and ("_connector" in state or "_accelerator_connector" in state):
        _record(state, lambda: _read_lightning(owner, is_inherited=True))
    _check_record(state)


@functools.cache
def _watch_lightning_reads(cls: Any) -> None:
    _before_use(cls, _LIGHTNING_READS, _check_lightning)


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
        if _observer.cpu_ranks and not chose_type:
            keywords["accelerator"] = accelerator = "cpu"
        # "auto" takes every GPU, but only one CPU process.
        if _observer.cpu_ranks and accelerator == "cpu" and devices == "auto":
            keywords["devices"] = _observer.cpu_ranks
        vars(owner)[_SETUP] = ()
        initialise(owner, *arguments, **keywords)
        chose_count = devices not in ("auto", -1, "-1") or strategy != "auto"
        chose_device = chose_type or isinstance(devices, list)
        _record(vars(owner), lambda: _read_lightning(owner, chose_count, chose_device))
        if not _observer.is_checking:
            _watch_lightning_reads(cls)
        _check_lightning(owner)

    cls.__init__ = joining
    _before_use(cls, uses, _check_lightning)


_watch_trainer = functools.partial(
    _watch_lightning, "PL_{}_", ("fit", "validate", "test", "predict")
)
_watch_fabric = functools.partial(_watch_lightning, "LT_", ("launch", "setup", "setup_module"))
_Watch = Callable[[Any], None]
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
    global _observer
    _observer = observer
    modules = {module for module, _ in _CLASSES}
    awaited = {key for key in _CLASSES if key[0] in sys.modules}

    def begin(module: str) -> None:
        if module in modules:
            awaited.update(key for key in _CLASSES if key[0] == module)

    def end() -> None:
        for key in tuple(awaited):
            if cls := _loaded(*key):
                awaited.discard(key)
                _CLASSES[key](cls)

    end()
    # The process of which this one is a fork may have set them up.
    _take_over_accelerate()
    for cls in filter(None, (_loaded(*key) for key in _OF_LIGHTNING)):
        _watch_lightning_reads(cls)
    hide_from_compiler(begin)
    hide_from_compiler(end)
    interception.watch_imports(begin, end)


def is_lightning_set_up() -> bool:
    """Whether this process has a Trainer or a Fabric."""
    classes = tuple(filter(None, (_loaded(*key) for key in _OF_LIGHTNING)))
    kinds = set(map(type, gc.get_objects())) if classes else ()
    return any(issubclass(kind, classes) for kind in kinds)
