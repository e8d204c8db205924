"""torch's pipeline schedules, and which stages each gives to a rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime as Interpreter

from pytest_distparallel import unsupported

LossFn = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class Schedule:
    name: str
    stages_per_rank: int = 1
    v_shaped: bool = False
    """The stages run down the ranks and back up, so rank 0 has the first and the last."""

    def __str__(self) -> str:
        return self.name

    def stage_count(self, ranks: int) -> int:
        return self.stages_per_rank * ranks

    def stage_indices(self, rank: int, ranks: int) -> list[int]:
        if self.v_shaped:
            return [rank, 2 * ranks - 1 - rank]
        return list(range(rank, self.stage_count(ranks), ranks))

    def build(
        self, stages: Sequence[Any], microbatches: int, loss_fn: LossFn | None, scale_grads: bool
    ) -> Any:
        """torch's object for this rank's stages."""
        kind = getattr(pipelining, f"Schedule{self.name}", None)
        if kind is None:
            unsupported(f"this torch has no {self.name} schedule")
        if self._keeps_neighbours_together(stages[0].group_size) and not issubclass(
            kind, Interpreter
        ):
            unsupported(f"this torch's {self.name} cannot run adjacent stages on one rank")
        held = stages[0] if self.stages_per_rank == 1 else list(stages)
        return kind(held, microbatches, loss_fn=loss_fn, scale_grads=scale_grads)

    def _keeps_neighbours_together(self, ranks: int) -> bool:
        return any(b - a == 1 for a, b in pairwise(self.stage_indices(ranks - 1, ranks)))


@dataclass(frozen=True)
class WrittenSchedule:
    """Actions in torch's CSV notation, a row for each rank.

    "2F0" is stage 2's forward pass of microbatch 0. B is a backward pass, I and W its two halves.
    """

    rows: Sequence[Sequence[str]]
    folder: Path

    def build(
        self, stages: Sequence[Any], microbatches: int, loss_fn: LossFn | None, scale_grads: bool
    ) -> Any:
        path = self.folder / "schedule.csv"
        path.write_text("".join(",".join(row) + "\n" for row in self.rows))
        schedule = Interpreter(list(stages), microbatches, loss_fn, scale_grads=scale_grads)
        schedule._load_csv(str(path))
        return schedule


GPIPE = Schedule("GPipe")
ONE_F_ONE_B = Schedule("1F1B")
INTERLEAVED = Schedule("Interleaved1F1B", 2)
LOOPED = Schedule("LoopedBFS", 2)
ZERO_BUBBLE = Schedule("InterleavedZeroBubble", 2)
ZERO_BUBBLE_V = Schedule("ZBVZeroBubble", 2, v_shaped=True)
DUAL_PIPE_V = Schedule("DualPipeV", 2, v_shaped=True)

TWO_STAGES_PER_RANK = (INTERLEAVED, LOOPED, ZERO_BUBBLE, ZERO_BUBBLE_V, DUAL_PIPE_V)
SCHEDULES = (GPIPE, ONE_F_ONE_B, *TWO_STAGES_PER_RANK)
