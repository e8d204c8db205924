"""Has accelerate, and so transformers' Trainer, and Lightning join a world, and reads the result.

It imports none of them. A class or a method that a version lacks is left out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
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


class Observer(Protocol):
    # How many ranks this machine has, if they are on CPU.
    cpu_ranks: int | None

    def check(self, read: Callable[[], Setup]) -> None:
        """A framework has been set up, or is being used."""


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
    )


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
        initialise(owner, *arguments, **keywords)
        chose_count = devices not in ("auto", -1, "-1") or strategy != "auto"
        vars(owner)[_CHOICES] = chose_count, chose_type or isinstance(devices, list)
        observer.check(lambda: _lightning_setup(owner))

    def checked(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            observer.check(lambda: _lightning_setup(owner))
            return method(owner, *arguments, **keywords)

        return call

    cls.__init__ = joining
    for name in vars(cls).keys() & uses:
        setattr(cls, name, checked(getattr(cls, name)))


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
    hide_from_compiler(begin)
    hide_from_compiler(end)
    of_python.watch_imports(begin, end)


def is_lightning_set_up() -> bool:
    """Whether this process has a Trainer or a Fabric."""
    classes = tuple(filter(None, (_loaded(*key) for key in _OF_LIGHTNING)))
    kinds = set(map(type, gc.get_objects())) if classes else ()
    return any(issubclass(kind, classes) for kind in kinds)
