"""What one rank brings to a check."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion
from pytest_distparallel.parity.names import (
    GRADIENT,
    INPUT,
    OUTPUT,
    Inventory,
    Model,
    Names,
    Part,
    at_step,
    buffers_of,
    encloses,
    is_data_parallel,
    is_moment,
    parts_of,
    state_name,
    walk,
)
from pytest_distparallel.parity.sharded.declarations import Declarations, Shards
from pytest_distparallel.parity.sharded.layout import Axis, Piece, Reduced
from pytest_distparallel.parity.sharded.parameters import (
    Held,
    held_in,
    optimizer_states,
    refuse_hidden_gradients,
)
from pytest_distparallel.parity.values import (
    Record,
    as_tensor,
    inputs_in,
    recording,
    results_in,
    text_of,
)
from pytest_distparallel.parity.weakness import AllowWeak, Weakness, Why, patterns_of


@dataclass(frozen=True)
class Manifest:
    """What a rank tells the others before any tensor moves."""

    rank: int
    call: str
    problem: Conclusion | None = None
    pieces: tuple[Piece, ...] = ()
    holds_whole_model: bool = False
    patterns: frozenset[str] = frozenset()
    used_patterns: frozenset[str] = frozenset()
    batch_checksum: int = 0
    series: Mapping[str, int] = field(default_factory=dict)
    """The length of each list of values, one a step, that was passed."""
    unreadable: tuple[Weakness, ...] = ()
    incomplete: frozenset[str] = frozenset()
    """Modules that lack some of the parameters that they have in the reference."""
    allow_weak: tuple[str, ...] = ()


class Holding:
    """Collects this rank's tensors, and describes them."""

    def __init__(
        self,
        rank: int,
        inventory: Inventory,
        batch_checksum: int,
        shards: Shards | None,
        allow_weak: object,
    ) -> None:
        self.rank, self.inventory, self._batch_checksum = rank, inventory, batch_checksum
        self.declarations = Declarations(shards)
        self._allow_weak = AllowWeak(patterns_of(allow_weak), inventory)
        self.tensors: dict[Piece, Tensor] = {}
        self.parts: list[Part] = []
        self.holds_whole_model = False
        self._parameters: list[tuple[str, Held]] = []
        self._counts: Counter[str] = Counter()
        self._series: dict[str, int] = {}
        self._unreadable: list[Weakness] = []
        self._incomplete: frozenset[str] = frozenset()

    def add_model(self, model: Model, names: Names | None, replicated: bool) -> None:
        self.parts = parts_of(model, names, self.inventory)
        self._parameters = list(self._find_parameters())
        shapes, first_name = self.inventory.shapes, self.inventory.first_name
        whole = {first_name[a] for a, held in self._parameters if self._is_whole(a, held)}
        self.holds_whole_model = (
            bool(shapes)
            and whole == set(shapes)
            and not replicated
            and not any(is_data_parallel(part.module) for part in self.parts)
        )

    def add_gradients(self) -> None:
        refuse_hidden_gradients([held for _, held in self._parameters])
        for alias, held in self._parameters:
            self._add_gradient(alias, held)

    def add_input_gradients(self, batch: object) -> None:
        inputs = [(path, tensor) for path, tensor in inputs_in(batch) if tensor.requires_grad]
        if not inputs:
            raise CannotCompare("batch= holds no tensor that requires a gradient: leave it out")
        for path, tensor in inputs:
            self._add_gradient(path, Held(tensor, tensor))

    def add_outputs(self, outputs: object) -> None:
        for path, leaf in results_in(outputs, OUTPUT):
            tensor, text = as_tensor(leaf), text_of(leaf)
            # These have no tolerance to loosen, so allowing them means leaving them out.
            if (tensor is None or isinstance(leaf, int)) and self._allow_weak.covers(path):
                continue
            if tensor is not None:
                self.add(path, tensor, is_number=text is not None)
            elif text is not None:
                piece = Piece(path, path, 0, self.rank, (0,), torch.uint8, absent=True, text=text)
                self.tensors[piece] = torch.empty(0)
            else:
                self._unreadable.append(Weakness(path, Why.UNREADABLE, type(leaf).__name__))

    def add_records(self, records: Sequence[Record], incomplete: frozenset[str]) -> None:
        self._incomplete = incomplete
        for module, path, tensor in records:
            declared_as = INPUT if path.startswith(INPUT) else module or OUTPUT
            self.add(f"{module}:{path}", tensor, declared_as=declared_as)

    def add_weights(self, *, buffers: bool) -> None:
        for alias, held in self._parameters:
            self.add(alias, held.value, axes=held.axes, weight=True)
        for part in self.parts if buffers else ():
            for name, buffer in buffers_of(part.module):
                if (alias := part.rename(name)) in self.inventory.first_name:
                    self.add(alias, buffer, weight=True)

    def add_training_state(self) -> None:
        """The last gradients and the optimizer's state, as far as they are still there."""
        trainable = [(alias, h) for alias, h in self._parameters if h.trained.requires_grad]
        states = optimizer_states([held.trained for _, held in trainable])
        for alias, held in trainable:
            for key, tensor in states.get(id(held.trained), {}).items():
                if not is_moment(key, tensor, held.trained):
                    continue
                if tensor.shape == held.trained.shape:
                    self.add(alias, held.own_part(tensor), axes=held.axes, weight=True, state=key)
                elif isinstance(held.value, DTensor) or self._is_whole(alias, held):
                    self.add(alias, tensor, state=key)  # such as Adafactor's rows and columns
            if (gradient := held.gradient()) is not None:
                self.add(alias, gradient, axes=held.axes, state=GRADIENT)

    def add_scalar(self, name: str, value: object) -> None:
        if value is None:
            return
        if isinstance(value, (int, float)):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        if not isinstance(value, Tensor) or math.prod(value.shape) != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value)
            raise CannotCompare(
                f"{name} must be one number for the whole batch, not {found}: combine the "
                "microbatches' values first, and pass None on a rank that has none"
            )
        self.add(name, value, scalar=True)

    def add_series(self, name: str, values: Sequence[object] | Tensor | None, steps: int) -> None:
        if values is None:
            return
        # A stage that sees no loss has an empty list.
        self._series[name] = sum(value is not None for value in values)
        if len(values) not in (0, steps):
            raise CannotCompare(
                f"{len(values)} values of {name} were passed for {steps} steps: pass one a step"
            )
        for step, value in enumerate(values, 1):
            self.add_scalar(at_step(name, step), value)

    def add(
        self,
        alias: str,
        tensor: Tensor,
        *,
        axes: tuple[Axis, ...] = (),
        declared_as: str | None = None,
        state: str | None = None,
        absent: bool = False,
        scalar: bool = False,
        is_number: bool = False,
        weight: bool = False,
    ) -> None:
        if tensor.is_meta:
            raise CannotCompare(
                f"{alias} is on the meta device: give it values, or pass only what this rank runs"
            )
        keys = [declared_as] if declared_as else self.inventory.aliases(alias)
        # A wildcard meant for every parameter must not shard the loss.
        if scalar and alias not in self.declarations.patterns:
            keys = []
        if (layout := self.declarations.layout_of(tensor, keys)) is None:
            return
        with torch.no_grad():
            local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
        if scalar and local.numel() == 1:
            local = local.reshape(())
        for axis in layout.axes:
            # Declaring a parameter partial describes its gradient, and a number has no shards.
            if not (weight if isinstance(axis.how, Reduced) else is_number):
                axes += (axis,)
        name = self.inventory.first_name.get(alias, alias)
        if state:
            name, alias = state_name(name, state), state_name(alias, state)
        piece = Piece(
            name,
            alias,
            self._counts[alias],
            self.rank,
            tuple(local.shape),
            local.dtype,
            axes,
            absent,
            None if is_number and not axes else layout.restored_by,
        )
        self._counts[alias] += 1
        self.tensors[piece] = local.to_dense() if local.layout != torch.strided else local

    def manifest(self, call: str) -> Manifest:
        return Manifest(
            self.rank,
            call,
            None,
            tuple(self.tensors),
            # Whole weights with split results are sequence or context parallelism at work.
            self.holds_whole_model and not any(piece.axes for piece in self.tensors),
            self.declarations.patterns,
            frozenset(self.declarations.used),
            self._batch_checksum,
            self._series,
            tuple(self._unreadable),
            self._incomplete,
            self._allow_weak.patterns,
        )

    def _is_whole(self, alias: str, held: Held) -> bool:
        layout = self.declarations.layout_of(held.value, self.inventory.aliases(alias))
        shape = self.inventory.shapes.get(self.inventory.first_name.get(alias, ""))
        return bool(layout and not layout.axes and tuple(held.value.shape) == shape)

    def _add_gradient(self, alias: str, held: Held) -> None:
        gradient = held.gradient()
        absent = gradient is None
        self.add(alias, held.value if gradient is None else gradient, axes=held.axes, absent=absent)

    def _find_parameters(self) -> Iterator[tuple[str, Held]]:
        """Under the reference's names. A weight that both models tie appears once."""
        seen: dict[object, Held] = {}
        for part in self.parts:
            for name, held in held_in(part.module):
                alias = part.rename(name)
                key = (id(held.trained), self.inventory.first_name.get(alias, alias))
                is_wanted = held.trained.requires_grad or alias in self.inventory.first_name
                if is_wanted and seen.setdefault(key, held) is held:
                    yield alias, held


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
