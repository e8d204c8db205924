"""Building the unsharded model from the weights of a sharded one, on the judging rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pytest_distparallel.outcomes import WrongResult
from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion, Row, some, table
from pytest_distparallel.parity.names import (
    Inventory,
    Model,
    Names,
    buffers_of,
    is_data_parallel,
    parameters_of,
    parts_of,
)
from pytest_distparallel.parity.protocol import Check, Exchange, Terms, conduct
from pytest_distparallel.parity.sharded.declarations import Shards
from pytest_distparallel.parity.sharded.holding import Holding
from pytest_distparallel.parity.sharded.layout import Piece, Restorers, ShapesDiffer, assemble
from pytest_distparallel.parity.sharded.parameters import held_in
from pytest_distparallel.parity.unsharded.runs import device_of, drawing_apart
from pytest_distparallel.parity.values import copy_with


@dataclass(frozen=True)
class Gathered:
    inventory: Inventory
    model: nn.Module | None
    """Only the judging rank has it."""
    note: str | None
    """What to add to the message of a mismatch."""


def gather(
    exchange: Exchange,
    model: Model,
    make_model: Callable[[], nn.Module],
    batch: object,
    shards: Shards | None,
    names: Names | None,
) -> Gathered:
    """Collective, and so raises alike on every rank."""
    __tracebackhide__ = True
    gathering, inventory = None, Inventory({}, {}, frozenset())

    def prepare() -> Holding:
        nonlocal gathering, inventory
        held = [
            h.value for part in parts_of(model, None, inventory) for _, h in held_in(part.module)
        ]
        if exchange.is_judge:
            device = device_of([tensor for tensor in held if not tensor.is_meta], batch)
            gathering = Gathering(_build(make_model, device), device)
            inventory = Inventory.of(gathering.skeleton)
        return Holding(exchange.rank, inventory, 0, None, ())

    def hold() -> Holding:
        holding = Holding(exchange.rank, inventory, 0, shards, ())
        holding.add_model(model, names, replicated=True)
        holding.add_weights(buffers=True)
        # The same declarations serve the checks, where they also name the loss and the outputs.
        holding.declarations.used.update(holding.declarations.patterns)
        return holding

    def check(terms: Terms) -> Check:
        assert gathering
        gathering.restorers = terms.restorers
        return gathering

    conduct(exchange, "from_sharded", prepare, None).deliver()
    inventory = exchange.share(inventory)[0]
    conduct(exchange, "from_sharded", hold, check).deliver()
    note = exchange.share(gathering.note() if gathering else None)[0]
    return Gathered(inventory, gathering.whole if gathering else None, note)


def _build(make_model: Callable[[], nn.Module], device: torch.device) -> nn.Module:
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise CannotCompare("make_model must be a function that builds the unsharded model")
    with drawing_apart(device):
        model = make_model()
    if not isinstance(model, nn.Module):
        raise CannotCompare(f"make_model() returned {type(model).__name__}, not an nn.Module")
    if is_data_parallel(model) or any(isinstance(p, DTensor) for p in model.parameters()):
        raise CannotCompare("make_model() returned a sharded model: it must build a whole one")
    return model


class Gathering:
    """Takes the ranks' weights, as a check would, and keeps them."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.skeleton, self._device = model, device
        self.whole: nn.Module | None = None
        self._tensors = dict([*buffers_of(model), *parameters_of(model)])
        self._saved = set(map(id, model.state_dict(keep_vars=True).values()))
        self._values: dict[int, Tensor] = {}
        self._misfits: list[Row] = []
        self._differing: list[Row] = []
        self.restorers: Restorers = {}
        self._other_buffers: list[str] = []

    def take(self, held: Mapping[Piece, Tensor]) -> None:
        name, ranks = next(iter(held)).name, frozenset(piece.rank for piece in held)
        label = " = ".join(dict.fromkeys(piece.alias for piece in held))
        if (own := self._tensors.get(name)) is None:
            self._misfits.append(Row(label, ranks, "not in the reference: map it with names="))
            return
        try:
            values = [replica.value for replica in assemble(held, self.restorers)]
            if shapes := [tuple(v.shape) for v in values if v.shape != own.shape]:
                raise ShapesDiffer(
                    f"{shapes[0]} instead of {tuple(own.shape)}; "
                    "if it is a shard, declare it in shards="
                )
        except ShapesDiffer as error:
            # A rank may shard a constant as it likes.
            if isinstance(own, nn.Parameter) or (own.is_meta and id(own) in self._saved):
                self._misfits.append(Row(label, ranks, f"wrong shape: {error}"))
            return
        # to_empty() leaves rubbish in a buffer that no checkpoint has. A copy of that would match.
        if id(own) not in self._saved:
            if not own.is_meta and not all(
                _equal(own.cpu().to(value.dtype), value) for value in values
            ):
                self._other_buffers.append(name)
            self._values[id(own)] = own.to(values[0].dtype)
            return
        if not all(_equal(values[0], value) for value in values[1:]):
            self._differing.append(Row(label, ranks, "replicas differ"))
        self._values[id(own)] = values[0]

    def conclusion(self) -> Conclusion:
        named = {row.name.partition(" = ")[0] for row in self._misfits}
        lacking = {
            id(tensor): Row(name, frozenset(), "no rank holds it")
            for name, tensor in reversed(self._tensors.items())
            if isinstance(tensor, nn.Parameter) or (tensor.is_meta and id(tensor) in self._saved)
            if id(tensor) not in self._values and name not in named
        }
        if rows := [*self._misfits, *reversed(lacking.values())]:
            headline = (
                f"the sharded model does not fit make_model()'s: {rows[0].name}{rows[0].where}"
            )
            return Conclusion(f"{headline}\n\n{table(rows)}", CannotCompare)
        if rows := self._differing:
            return Conclusion(
                f"the copies of {some([row.name for row in rows])} differ before any step\n\n"
                f"{table(rows)}\n\nEach rank drew its own values, or to_empty() left them unset or "
                "untied: seed the ranks alike or broadcast, and tie weights after to_empty().",
                WrongResult,
            )
        self.whole = copy_with(self.skeleton, self._placed, self._values)
        return Conclusion()

    def note(self) -> str | None:
        if not self._other_buffers:
            return None
        return (
            f"The ranks have other values than make_model() in {some(self._other_buffers)}. "
            "After to_empty(), a buffer that is not in the state dict must be computed again."
        )

    def _placed(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            raise CannotCompare(
                "make_model() left a buffer or a tensor that is not in the state dict on the meta "
                "device, and the ranks' own may be unset: build the model on a real device"
            )
        return tensor.to(self._device)


def _equal(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
