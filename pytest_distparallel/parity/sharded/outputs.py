"""Recording the outputs of this rank's modules, under the reference's names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch import nn

from pytest_distparallel.parity.names import INPUT, Part, encloses, walk
from pytest_distparallel.parity.output_hooks import Record, recording
from pytest_distparallel.parity.sharded.parameters import held_in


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
