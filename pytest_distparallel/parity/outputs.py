"""Recording what modules return, in the reference and on the ranks alike."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from pytest_distparallel.parity.names import INPUT, OUTPUT, Part, encloses, walk
from pytest_distparallel.parity.sharded.parameters import held_in
from pytest_distparallel.parity.values import tensors_in

Record = tuple[str, str, Tensor]
"""A module's name, a path such as "output.0", and a copy of the tensor there."""


@contextmanager
def recording(
    modules: Mapping[str, nn.Module], inputs_of: Collection[str]
) -> Iterator[list[Record]]:
    """Every floating-point output, and the floating-point arguments of the modules `inputs_of`."""
    records: list[Record] = []

    def hook(name: str, module: nn.Module, args: Any, kwargs: Any, output: object) -> None:
        # An object beside tensors is a cache, which holds other calls' results too.
        found = list(tensors_in(output, OUTPUT, in_objects=False))
        found = found or list(tensors_in(output, OUTPUT))
        if name in inputs_of:
            given = [*enumerate(args), *kwargs.items()]
            found += [(f"{INPUT}.{key}", x) for key, x in given if isinstance(x, Tensor)]
        records.extend((name, p, t.detach().clone()) for p, t in found if t.is_floating_point())

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield records


def record_outputs(
    parts: Sequence[Part], forward: Callable[[], object]
) -> tuple[list[Record], frozenset[str]]:
    """The records of one `forward()`, and the modules that lack some of their parameters."""
    incomplete: set[str] = set()
    with ExitStack() as stack:
        by_part = []
        for part in parts:
            modules, its_incomplete = _counterparts(part)
            by_part.append(stack.enter_context(recording(modules, its_incomplete)))
            incomplete |= its_incomplete
        forward()
    # Two stages on one rank have the same name, and each has inputs of its own.
    records = [
        (module, f"{path}.{index}" if path.startswith(INPUT) else path, tensor)
        for index, found in enumerate(by_part)
        for module, path, tensor in found
    ]
    return records, frozenset(incomplete)


def _counterparts(part: Part) -> tuple[dict[str, nn.Module], set[str]]:
    found, incomplete = {}, set()
    first_name, shapes = part.inventory.first_name, part.inventory.shapes
    held = [name for name, _ in held_in(part.module)]
    for path, module in walk(part.module):
        try:
            name = part.rename(path)
        except Exception:  # a function written with parameters in mind
            continue
        if name in part.inventory.modules:
            found[name] = module
            ours = {part.rename(inner) for inner in held if encloses(path, inner)}
            theirs = {n for n in first_name if first_name[n] in shapes and encloses(name, n)}
            if ours < theirs and not {first_name[n] for n in theirs} <= set(
                map(first_name.get, ours)
            ):
                incomplete.add(name)
    return found, incomplete
