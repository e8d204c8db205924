"""Matching the sharded model's modules and parameters with the reference's, by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from pytest_distparallel.compat import private_models
from pytest_distparallel.compat.private_models import WRAPPED_UNDER, children_of, is_replicated
from pytest_distparallel.parity.conclusion import CannotCompare

Renaming = Mapping[str, str] | Callable[[str], str]
Names = Renaming | Sequence[Renaming | None]
Model = nn.Module | Sequence[Any]

INPUT, OUTPUT, LOSS, GRADIENT_NORM = "input", "output", "loss", "gradient norm"
GRADIENT = "gradient"


def at_step(name: str, number: int) -> str:
    return f"{name} at step {number}"


def state_name(parameter: str, key: str) -> str:
    """Of what training leaves beside a weight: its last gradient, or the optimizer's state."""
    return f"{parameter} ({key})"


def is_moment(key: str, value: object, parameter: Tensor) -> bool:
    """Whether an entry of an optimizer's state can tell of the gradients, as no counter can."""
    return key != "step" and isinstance(value, Tensor) and bool(value.ndim or not parameter.ndim)


def parameter_behind(name: str) -> str | None:
    """The reverse of `state_name`."""
    return name.rpartition(" (")[0] if name.endswith(")") else None


def encloses(outer: str, inner: str) -> bool:
    return not outer or inner.startswith(f"{outer}.")


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name it has, parents first, as if there were no wrappers."""
    yield path, module
    for name, child in children_of(module):
        wrapped = name in WRAPPED_UNDER or isinstance(module, DistributedDataParallel)
        yield from walk(child, path if wrapped else join(path, name))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def parameters_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in walk(model):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield join(path, name), parameter


def buffers_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in walk(model):
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            yield join(path, name), buffer


def is_data_parallel(model: nn.Module) -> bool:
    return any(
        isinstance(module, (DistributedDataParallel, FSDPModule))
        or is_replicated(module)
        or private_models.is_fsdp1_wrapper(module)
        for module in model.modules()
    )


@dataclass(frozen=True)
class Inventory:
    """What every rank knows of the reference model."""

    first_name: Mapping[str, str]
    """From each name of a parameter or buffer to its first one; they differ when tied."""
    shapes: Mapping[str, tuple[int, ...]]
    """Of the parameters, by first name."""
    modules: frozenset[str]

    @classmethod
    def of(cls, model: nn.Module) -> Inventory:
        seen: dict[int, str] = {}
        tensors = chain(parameters_of(model), buffers_of(model))
        first_name = {name: seen.setdefault(id(tensor), name) for name, tensor in tensors}
        shapes = {first_name[name]: tuple(p.shape) for name, p in parameters_of(model)}
        return cls(first_name, shapes, frozenset(path for path, _ in walk(model)))

    def knows(self, name: str) -> bool:
        return name in self.first_name or name in self.modules

    def aliases(self, name: str) -> list[str]:
        """`name`, then the other names of the same tensor."""
        first = self.first_name.get(name)
        return [name, *(other for other, same in self.first_name.items() if same == first)]


@dataclass(frozen=True)
class Part:
    """A module that this rank holds, and the way from its names to the reference's."""

    module: nn.Module
    renaming: Renaming
    inventory: Inventory

    def rename(self, name: str) -> str:
        if callable(self.renaming):
            return self.renaming(name)
        for prefix in sorted(self.renaming, key=len, reverse=True):
            if not prefix or name == prefix or name.startswith(f"{prefix}."):
                return join(self.renaming[prefix], name[len(prefix) :].lstrip("."))
        # Frameworks' own wrappers follow DDP in calling what they wrap "module".
        bare = name
        while not self.inventory.knows(bare) and bare.split(".")[0] == "module":
            bare = bare.partition(".")[2]
        return bare if self.inventory.knows(bare) else name


def parts_of(model: Model, names: Names | None, inventory: Inventory) -> list[Part]:
    given = list(model) if isinstance(model, (list, tuple)) else [model]
    modules: list[Any] = [m if isinstance(m, nn.Module) else getattr(m, "submod", m) for m in given]
    for module in modules:
        if not isinstance(module, nn.Module):
            raise CannotCompare(
                "the first argument must be this rank's module or a list of its stages, "
                f"not {type(module).__name__}; pass [] on a rank that holds none"
            )
    renamings = list(names) if isinstance(names, (list, tuple)) else [names] * len(modules)
    if len(renamings) != len(modules):
        raise CannotCompare(
            f"names= has {len(renamings)} entries for {len(modules)} modules: give one for each"
        )
    parts = []
    for module, renaming in zip(modules, renamings, strict=True):
        if not (renaming is None or callable(renaming) or isinstance(renaming, Mapping)):
            raise CannotCompare('names= must be a function or a dict, as in {"0": "blocks.2"}')
        parts.append(Part(module, renaming or {}, inventory))
    return parts
