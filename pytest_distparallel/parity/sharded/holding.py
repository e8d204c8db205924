"""What one rank brings to a check."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion
from pytest_distparallel.parity.names import (
    INPUT,
    OUTPUT,
    Inventory,
    Model,
    Names,
    Part,
    at_step,
    buffers_of,
    is_data_parallel,
    parameters_of,
    parts_of,
)
from pytest_distparallel.parity.nests import (
    differentiable_in,
    enclosed_in,
    tensors_in,
    unreadable_in,
)
from pytest_distparallel.parity.recording import Record
from pytest_distparallel.parity.sharded.declarations import Declarations, Shards
from pytest_distparallel.parity.sharded.layout import Piece, Reduced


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
    unreadable: tuple[str, ...] = ()
    incomplete: frozenset[str] = frozenset()
    """Modules that lack some of the parameters that they have in the reference."""


class Holding:
    """Collects this rank's tensors, and describes them."""

    def __init__(
        self, rank: int, inventory: Inventory, batch_checksum: int, shards: Shards | None
    ) -> None:
        self.rank, self.inventory, self._batch_checksum = rank, inventory, batch_checksum
        self.declarations = Declarations(shards)
        self.tensors: dict[Piece, Tensor] = {}
        self.parts: list[Part] = []
        self.holds_whole_model = False
        self._counts: Counter[str] = Counter()
        self._series: dict[str, int] = {}
        self._unreadable: list[str] = []
        self._incomplete: frozenset[str] = frozenset()

    def add_model(self, model: Model, names: Names | None, replicated: bool) -> None:
        self.parts = parts_of(model, names, self.inventory)
        shapes, whole = self.inventory.shapes, set()
        for alias, parameter in self._parameters():
            layout = self.declarations.layout_of(parameter, self.inventory.aliases(alias))
            name = self.inventory.first_name.get(alias)
            if layout and not layout.axes and tuple(parameter.shape) == shapes.get(name or ""):
                whole.add(name)
        self.holds_whole_model = (
            bool(shapes)
            and whole == set(shapes)
            and not replicated
            and not any(is_data_parallel(part.module) for part in self.parts)
        )

    def add_gradients(self) -> None:
        for alias, parameter in self._parameters():
            if parameter.requires_grad or alias in self.inventory.first_name:
                self._add_gradient(alias, parameter)

    def add_input_gradients(self, batch: object) -> None:
        inputs = list(differentiable_in(batch, "batch"))
        if not inputs:
            raise CannotCompare("batch= holds no tensor that requires a gradient: leave it out")
        for path, tensor in inputs:
            self._add_gradient(path, tensor)

    def add_outputs(self, outputs: object) -> None:
        for path, tensor in chain(tensors_in(outputs, OUTPUT), enclosed_in(outputs, OUTPUT)):
            self.add(path, tensor)
        self._unreadable = unreadable_in(outputs, OUTPUT)

    def add_records(self, records: Sequence[Record], incomplete: frozenset[str]) -> None:
        self._incomplete = incomplete
        for module, path, tensor in records:
            declared_as = INPUT if path.startswith(INPUT) else module or OUTPUT
            self.add(f"{module}:{path}", tensor, declared_as=declared_as)

    def add_weights(self, *, buffers: bool) -> None:
        for alias, parameter in self._parameters():
            if parameter.requires_grad or alias in self.inventory.first_name:
                self.add(alias, parameter, weight=True)
        for part in self.parts if buffers else ():
            for name, buffer in buffers_of(part.module):
                if (alias := part.rename(name)) in self.inventory.first_name:
                    self.add(alias, buffer, weight=True)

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
        declared_as: str | None = None,
        absent: bool = False,
        scalar: bool = False,
        weight: bool = False,
    ) -> None:
        if tensor.is_meta:
            raise CannotCompare(f"{alias} is on the meta device: pass only what this rank runs")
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
        piece = Piece(
            self.inventory.first_name.get(alias, alias),
            alias,
            self._counts[alias],
            self.rank,
            tuple(local.shape),
            local.dtype,
            # Declaring a parameter partial describes its gradient.
            tuple(axis for axis in layout.axes if not (weight and isinstance(axis.how, Reduced))),
            absent,
            layout.restored_by,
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
        )

    def _add_gradient(self, alias: str, tensor: Tensor) -> None:
        # Megatron-style trainers accumulate into main_grad and leave grad empty or stale.
        gradient = getattr(tensor, "main_grad", None)
        gradient = tensor.grad if gradient is None else gradient
        self.add(alias, tensor if gradient is None else gradient, absent=gradient is None)

    def _parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Under the reference's names. A weight that both models tie appears once."""
        seen = set()
        for part in self.parts:
            for name, parameter in parameters_of(part.module):
                alias = part.rename(name)
                key = (id(parameter), self.inventory.first_name.get(alias, alias))
                if key not in seen:
                    seen.add(key)
                    yield alias, parameter
