"""Private names of DDP and FSDP, which tell for which module a call is made."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.distributed import _composable_state

from pytest_distparallel.compat import name_check
from pytest_distparallel.compat.originals import sys, weakref
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.torch_originals import torch

_SHARDINGS = Patch(
    Where.CHECKS,
    "The registry of modules that `fully_shard` fills",
    "To tell apart models whose modules have the same names",
)

FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
FSDP1 = "torch.distributed.fsdp._runtime_utils"
DDP = "torch.nn.parallel.distributed"
MODULES = frozenset({FSDP2, FSDP1, DDP})
# A rank may checkpoint or compile a layer that its peers do not.
_WRAPPINGS = re.compile(r"(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)(\.|$)")

# The wrapper, the module's name, the class of the model that has it if FSDP does not know,
# and what was noted as its root was sharded.
Found = tuple[str, str, str, Any]
_notes: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def note_each_sharding(note: Callable[[], object]) -> None:
    """Through the registry of `fully_shard`, as importing that function takes a second."""
    stock: Any = _composable_state._module_state_mapping
    base: Any = type(stock)

    class Registry(base):
        def __setitem__(self, module: Any, state: Any) -> None:
            super().__setitem__(module, state)
            if module not in stock:
                _notes[module] = note()

    _SHARDINGS.set(_composable_state, "_module_state_mapping", Registry(stock))


class WrappedModules:
    def __init__(self) -> None:
        self._knows_fsdp = not name_check.problems(name_check.FSDP)
        self._units: weakref.WeakKeyDictionary[Any, Found] = weakref.WeakKeyDictionary()
        # Each DDP that has been seen, with the ids of its parameters.
        self._replicas: list[tuple[weakref.ref[Any], set[int]]] = []

    def of_frame(self, frame: FrameType) -> Found | None:
        """For a frame in one of MODULES. None if a frame further out may know."""
        module, names = frame.f_globals["__name__"], frame.f_code.co_varnames
        if module != DDP and not self._knows_fsdp:
            return None
        if module == FSDP1 and "state" in names and "handle" in names:
            return _flat_unit(frame.f_locals["state"], frame.f_locals.get("handle"))
        owner = frame.f_locals.get("self") if names[:1] == ("self",) else None
        if module == FSDP2 and hasattr(owner, "_module_fqn"):
            return self._unit(owner, frame)
        if module == DDP and isinstance(owner, sys.modules[DDP].DistributedDataParallel):
            return self._replica(owner)
        return None

    def of_reducer(self) -> Found | None:
        """DDP's reducer is C++, and acts or runs its hook as a parameter gets its gradient."""
        parameter = getattr(torch._C._current_autograd_node(), "variable", None)
        replicas = (ref() for ref, parameters in self._replicas if id(parameter) in parameters)
        return next((self._replica(replica) for replica in replicas if replica is not None), None)

    def _replica(self, replica: Any) -> Found:
        if not any(ref() is replica for ref, _ in self._replicas):
            self._replicas = [entry for entry in self._replicas if entry[0]() is not None]
            self._replicas.append((weakref.ref(replica), set(map(id, replica.parameters()))))
        return "DDP", type(replica.module).__name__, "", None

    def _unit(self, unit: Any, frame: FrameType) -> Found | None:
        module = unit.modules[0]
        if unit._module_fqn is None:
            # Before the first forward pass it has no path.
            return "FSDP", "", type(module).__name__, _notes.get(module)
        if unit not in self._units:
            name, within = unit._module_fqn, ""
            if not name:
                name, within = _place_of_root(module, frame)
            state: Any = _composable_state._get_module_state(module)
            root = state._state_ctx.all_states[0]._modules[0] if state else module
            self._units[unit] = "FSDP", _plain(name), within, None if within else _notes.get(root)
        return self._units[unit]


def _place_of_root(root: Any, frame: FrameType) -> tuple[str, str]:
    """Layers that are sharded while their model is not are each a root, and have no name."""
    for model in reversed(list(_running_modules(frame))):
        for name, module in model.named_modules():
            if module is root:
                return name, type(model).__name__ if name else ""
    return "", ""


def _running_modules(frame: FrameType | None) -> Iterator[Any]:
    while frame is not None:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _flat_unit(state: Any, handle: Any) -> Found | None:
    known = getattr(state._exec_order_data, "param_to_fqn", {})
    if handle is None or not (paths := known.get(handle.flat_param)):
        return None
    return "FSDP", _plain(paths[0].removesuffix(handle.flat_param._fqns[0])), "", None


def _plain(name: str) -> str:
    return _WRAPPINGS.sub("", name).rstrip(".")
