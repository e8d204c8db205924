"""Trains a GPT or a BERT under data, tensor and pipeline parallelism at once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor

from pytest_distparallel.suites.gpt.data import Batch
from pytest_distparallel.suites.gpt.dtensors import local
from pytest_distparallel.suites.gpt.model import GPT
from pytest_distparallel.suites.gpt.sharding import shard
from pytest_distparallel.suites.gpt.staging import Stage, make_stage, sum_tied_gradients
from pytest_distparallel.suites.hybrid.data_parallel import LocalShards, Wrap, fsdp2
from pytest_distparallel.suites.hybrid.layout import Layout
from pytest_distparallel.suites.pipeline.driver import Pipeline, require_transfers
from pytest_distparallel.suites.pipeline.offloading import Offload
from pytest_distparallel.suites.pipeline.schedules import ONE_F_ONE_B, Schedule
from pytest_distparallel.world import World

MAX_NORM = 1.0


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    """Unlike Adam, it does not cancel a gradient that is too large by a constant factor."""
    return torch.optim.SGD(_decay_groups(model), lr=0.1, momentum=0.9)


def adam(model: nn.Module) -> torch.optim.Optimizer:
    # The keys' bias has no true gradient, and a tiny eps would blow its rounding up into steps.
    return torch.optim.AdamW(_decay_groups(model), lr=0.01, eps=1e-4)


def _decay_groups(model: nn.Module) -> list[dict[str, object]]:
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


@dataclass(frozen=True)
class Recipe:
    layout: Layout
    wrap: Wrap = fsdp2
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] = sgd
    schedule: Schedule = ONE_F_ONE_B
    offload: bool = False
    sequence_parallel: bool = False
    microbatch_rows: int = 2
    infer_shapes: bool = False
    """Have torch find the stages' shapes by a trial pass, which not every wrapper survives."""


class Trainer:
    """This rank's share of a training run. Every rank passes the whole model and whole batches.

    A model on the meta device is given memory, and random weights, only for this rank's shards.
    """

    def __init__(self, world: World, model: GPT, recipe: Recipe, rows: int) -> None:
        layout, schedule = recipe.layout, recipe.schedule
        require_transfers(world, layout.pp)
        self.recipe, self.mesh, self.device = recipe, layout.mesh(world), world.device
        self.offload = Offload(world.device)
        self.losses: list[Tensor] = []
        """One a step, on the ranks that hold the last stage."""
        self.grad_norms: list[Tensor] = []

        pp, count = self.mesh["pp"], schedule.stage_count(layout.pp)
        indices = schedule.stage_indices(pp.get_local_rank(), layout.pp)
        self.stages = [make_stage(model, index, count) for index in indices]
        stages = [
            PipelineStage(
                self._spread(stage),
                index,
                count,
                world.device,
                group=pp.get_group(),
                **({} if recipe.infer_shapes else self._examples(stage)),
            )
            for index, stage in zip(indices, self.stages, strict=True)
        ]
        microbatches = rows // (layout.dp * recipe.microbatch_rows)
        self.pipeline = Pipeline(schedule, stages, microbatches=microbatches)
        self.optimizers = [recipe.optimizer(stage) for stage in self.stages]

    def step(self, batch: Batch) -> None:
        self.backward(batch)
        self.update()

    def backward(self, batch: Batch) -> Tensor | None:
        """Leaves the whole batch's gradients on the stages. The last stage returns its loss."""
        dp = self.mesh["dp"]
        share = batch.split(dp.size())[dp.get_local_rank()]
        with self.offload if self.recipe.offload else nullcontext():
            # The wrappers average over the replicas, whose shares of the loss should add up.
            loss = self.pipeline.step(share, count=batch.count / dp.size())
        for module in self.pipeline.modules:
            if isinstance(inner := getattr(module, "module", None), LocalShards):
                inner.hand_over_gradients()
        sum_tied_gradients(self.stages, self.mesh["pp"])
        if loss is None:
            return None
        dist.all_reduce(loss, group=dp.get_group())
        self.losses.append(loss / dp.size())
        return self.losses[-1]

    @torch.no_grad()
    def update(self) -> None:
        """Clip the gradients, step the optimizers and clear the gradients."""
        self.grad_norms.append(self._grad_norm())
        scale = (MAX_NORM / (self.grad_norms[-1] + 1e-6)).clamp(max=1)
        for stage, optimizer in zip(self.stages, self.optimizers, strict=True):
            # Shard by shard: DTensor takes longer to plan this product than a whole step takes.
            for weight in stage.parameters():
                local(weight.grad).mul_(scale)
            optimizer.step()
            optimizer.zero_grad()

    def _grad_norm(self) -> Tensor:
        gradients = [
            weight.grad
            for stage in self.stages
            for name, weight in stage.named_parameters()
            # A tied weight counts once, as the embedding.
            if weight.grad is not None and not (stage.config.tied and name == "head.weight")
        ]
        norm = nn.utils.get_total_norm(gradients)
        squared = (norm.full_tensor() if isinstance(norm, DTensor) else norm).square()
        dist.all_reduce(squared, group=self.mesh["pp"].get_group())
        return squared.sqrt()

    def _examples(self, stage: Stage) -> dict[str, Any]:
        """Tensors shaped like a microbatch on its way into the stage and out of it."""
        config, recipe = stage.config, self.recipe
        positions = config.context // (recipe.layout.tp if recipe.sequence_parallel else 1)

        def example(*shape: int, dtype: torch.dtype = config.dtype) -> tuple[Tensor]:
            tensor = torch.empty(recipe.microbatch_rows, *shape, dtype=dtype, device="meta")
            return (tensor.requires_grad_(dtype.is_floating_point),)

        hidden = example(positions, config.width)
        return {
            "input_args": example(config.context, dtype=torch.int64) if stage.is_first else hidden,
            "output_args": example(config.context, config.vocabulary) if stage.is_last else hidden,
        }

    def _spread(self, stage: Stage) -> nn.Module:
        recipe = self.recipe
        if recipe.layout.tp > 1:
            shard(stage, self.mesh["tp"], sequence_parallel=recipe.sequence_parallel)
            if stage.is_last:
                # Uneven shards gather into a view with gaps, and a stage may check its strides.
                stage.head.register_forward_hook(lambda head, args, logits: logits.contiguous())
        if next(stage.parameters()).is_meta:
            _materialize(stage, self.device)
        return recipe.wrap(stage, self.mesh["dp"])


@torch.no_grad()
def _materialize(stage: Stage, device: torch.device) -> None:
    if stage.config.tied:
        raise ValueError("giving memory to a meta model unties its weights: use tied=False")
    stage.to_empty(device=device)
    for seed, (name, weight) in enumerate(stage.named_parameters()):
        # A seed for each weight keeps replicas equal, whatever the sizes of the shards before it.
        generator = torch.Generator(device).manual_seed(seed)
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        local(weight).normal_(mean, 0.02, generator=generator)
