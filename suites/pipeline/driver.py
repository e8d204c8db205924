"""Feeds whole batches to this rank's part of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from pytest_distparallel import unsupported
from pytest_distparallel.suites.gpt.data import Batch, make_batch, token_loss
from pytest_distparallel.suites.gpt.model import GPT, GPTConfig, make_model
from pytest_distparallel.suites.gpt.staging import make_stage
from pytest_distparallel.suites.pipeline.schedules import Schedule, WrittenSchedule
from pytest_distparallel.world import World

ROWS_PER_MICROBATCH = 2


def require_transfers(world: World, ranks: int) -> None:
    """A pipeline of one rank sends nothing, so it runs on any backend."""
    if ranks > 1:
        world.require("point_to_point")


def usual_microbatches(ranks: int) -> int:
    """The fewest that every schedule accepts."""
    return 2 * ranks


def model_and_batch(world: World, schedule: Schedule, **options: Any) -> tuple[GPT, Batch]:
    """A GPT with a layer for each stage, and a batch that fills the usual microbatches."""
    require_transfers(world, world.size)
    config = GPTConfig.fitting(stages=schedule.stage_count(world.size), **options)
    rows = ROWS_PER_MICROBATCH * usual_microbatches(world.size)
    return make_model(config, world.device), make_batch(config, world.device, rows)


def cut(
    world: World,
    model: GPT,
    schedule: Schedule,
    make: Callable[[GPT, int, int], nn.Module] = make_stage,
    **options: Any,
) -> list[PipelineStage]:
    """This rank's stages of a pipeline over the whole world."""
    count = schedule.stage_count(world.size)
    return [
        PipelineStage(make(model, index, count), index, count, world.device, **options)
        for index in schedule.stage_indices(world.rank, world.size)
    ]


class Pipeline:
    """`loss_fn(output, targets, count)` gives a microbatch's share of the batch's loss."""

    def __init__(
        self,
        schedule: Schedule | WrittenSchedule,
        stages: Sequence[Any],
        *,
        microbatches: int | None = None,
        loss_fn: Callable[[Any, Tensor, float], Tensor] = token_loss,
        scale_grads: bool = False,
    ) -> None:
        self.stages = list(stages)
        self.modules = [stage.submod for stage in stages]
        self.has_first = any(stage.is_first for stage in stages)
        self.has_last = any(stage.is_last for stage in stages)
        self.microbatches = microbatches or usual_microbatches(stages[0].group_size)
        self.output: Any = None
        self._count = 0.0
        self.schedule = schedule.build(
            stages,
            self.microbatches,
            lambda output, targets: loss_fn(output, targets, self._count),
            scale_grads,
        )

    def step(self, batch: Batch, *, count: float | None = None, **keywords: Any) -> Tensor | None:
        """Forward and backward. The rank with the last stage gets the sum of the losses."""
        return self._run(self.schedule.step, batch, count, keywords)

    def evaluate(self, batch: Batch) -> Tensor | None:
        """Like `step`, with no backward pass."""
        if not hasattr(self.schedule, "eval"):
            unsupported("this torch's schedules have no eval()")
        return self._run(self.schedule.eval, batch, None, {})

    def _run(
        self, run: Callable[..., Any], batch: Batch, count: float | None, keywords: dict[str, Any]
    ) -> Tensor | None:
        self._count = batch.count if count is None else count
        losses: list[Tensor] = []
        inputs = [batch.tokens] if self.has_first else []
        target = batch.targets if self.has_last else None
        self.output = run(*inputs, target=target, losses=losses, **keywords)
        return torch.stack(losses).detach().sum() if self.has_last else None
