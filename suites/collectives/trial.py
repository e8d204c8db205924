"""One call on one rank: its tensors, and what must be true of them afterwards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from pytest_distparallel import World
from pytest_distparallel.suites.collectives import values
from pytest_distparallel.suites.collectives.values import Expected

# Unused elements after each tensor, where a backend that pads in place would write.
_MARGIN = 8
_NOISE_SLOT = 10_000


@dataclass(frozen=True)
class Form:
    """One way to call the backend. A backend may refuse a form that is not required."""

    name: str
    call: Callable[[Trial], Any]
    reduces: bool = False
    required: bool = False
    has_async_op: bool = True


@dataclass(frozen=True)
class Case:
    """The defaults are the plain case, which any backend that has the form must handle."""

    form: Form
    shape: tuple[int, ...] = (3, 5)
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    layout: str = "contiguous"
    async_op: bool = False
    root: int = -1
    # Gives every value this magnitude or a little less, with one sign at each position.
    magnitude: float | None = None

    def __str__(self) -> str:
        words = [
            self.form.name,
            self.op if self.form.reduces else "",
            f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}",
            self.layout if self.layout != "contiguous" else "",
            "async" if self.async_op else "",
        ]
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class _Watched:
    role: str
    expected: Expected | None
    tensor: torch.Tensor
    memory: torch.Tensor
    memory_before: torch.Tensor

    def problem(self) -> str | None:
        memory = self.memory.cpu()
        geometry = (self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset())
        if self.tensor.untyped_storage().data_ptr() != self.memory.untyped_storage().data_ptr():
            return f"{self.role}: it was moved to other memory, which views of it do not see"
        actual = memory.as_strided(*geometry)
        if self.expected and (mismatch := self.expected.mismatch(actual)):
            return f"{self.role}: {mismatch}"
        untouched = self.memory_before.clone()
        untouched.as_strided(*geometry).copy_(actual)
        if Expected(untouched).mismatch(memory):
            return f"{self.role}: memory outside the tensor was overwritten"
        return None


@dataclass(frozen=True)
class Trial:
    """Ranks here count within the group; `members` turns them into global ranks."""

    world: World
    case: Case
    group: dist.ProcessGroup | None
    members: Sequence[int]
    # Sets this trial's values apart from others', so that a stale buffer cannot pass.
    serial: int = 0
    _watched: list[_Watched] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return self.members.index(self.world.rank)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def root(self) -> int:
        return self.case.root % self.size

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that every collective takes, with the op for one that reduces."""
        options: dict[str, Any] = {"group": self.group, "async_op": self.case.async_op}
        if self.case.form.reduces:
            options["op"] = _reduce_op(self.case.op)
        return options

    def value(self, rank: int, slot: int = 0, repeats: int | None = None) -> torch.Tensor:
        """What a rank contributes. `repeats` makes it that many times as long."""
        case, shape = self.case, self.case.shape
        if repeats is not None:
            shape = (repeats * math.prod(shape[:1]), *shape[1:])
        op = case.op if case.form.reduces else None
        slot += self.serial * 307
        flat = values.contribution(math.prod(shape), case.dtype, op, rank, self.size, slot)
        if case.magnitude is not None:
            sign = 1 - 2 * (torch.arange(len(flat)) % 2)
            flat = (sign * case.magnitude * (0.9 + flat.double().tanh() / 20)).to(case.dtype)
        return flat.view(shape)

    def reduced(self, slot: int = 0, repeats: int | None = None) -> Expected:
        parts = [self.value(rank, slot, repeats) for rank in range(self.size)]
        return values.reduction(parts, self.case.op)

    def input(self, value: torch.Tensor) -> torch.Tensor:
        """A tensor that the call must leave as it is."""
        return self._place("input", value.shape, value, Expected(value))

    def output(self, expected: torch.Tensor | Expected) -> torch.Tensor:
        """A tensor of noise that the call must fill."""
        expected = expected if isinstance(expected, Expected) else Expected(expected)
        return self._place("output", expected.value.shape, None, expected)

    def in_place(self, value: torch.Tensor, expected: Expected | None) -> torch.Tensor:
        """A tensor that the call may change, to `expected` if that is given."""
        return self._place("output", value.shape, value, expected)

    def problem(self) -> str | None:
        """The first thing wrong with this rank's tensors."""
        return next(filter(None, (watched.problem() for watched in self._watched)), None)

    def _place(
        self, role: str, shape: torch.Size, start: torch.Tensor | None, expected: Expected | None
    ) -> torch.Tensor:
        length, strides, offset = _geometry(shape, self.case.layout)
        slot = _NOISE_SLOT + len(self._watched)
        before = values.contribution(length + _MARGIN, self.case.dtype, None, self.rank, 2, slot)
        if start is not None:
            before.as_strided(shape, strides, offset).copy_(start)
        elif expected is not None and self.case.dtype == torch.bool:
            before.as_strided(shape, strides, offset).copy_(~expected.value)
        memory = before.to(self.world.device, copy=True)
        tensor = memory.as_strided(shape, strides, offset)
        self._watched.append(_Watched(role, expected, tensor, memory, before))
        return tensor


def _geometry(shape: torch.Size, layout: str) -> tuple[int, tuple[int, ...], int]:
    """The length of the memory that a tensor lies in, its strides and its offset."""
    count = math.prod(shape)
    rows_first = tuple(math.prod(max(n, 1) for n in shape[d + 1 :]) for d in range(len(shape)))
    if layout == "column":
        return 3 * count, tuple(3 * stride for stride in rows_first), 1
    if layout == "transposed":
        return count, tuple(math.prod(shape[:d]) for d in range(len(shape))), 0
    offset = {"contiguous": 0, "offset": 3}[layout]
    return count + offset, rows_first, offset


def _reduce_op(name: str) -> Any:
    op = getattr(dist.ReduceOp, name)
    if name != "PREMUL_SUM":
        return op
    if not callable(op):
        raise NotImplementedError(f"torch {torch.__version__} has no public way to give the factor")
    return op(values.PREMUL_FACTOR)
