"""Pipeline stages of the GPT, which keep the whole model's parameter names."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel.suites.gpt.dtensors import local
from pytest_distparallel.suites.gpt.model import GPT


class Stage(nn.Module):
    """A copy of some consecutive layers, with the embeddings or the head if they adjoin."""

    def __init__(self, model: GPT, layers: range) -> None:
        super().__init__()
        self.config = model.config
        self.is_first, self.is_last = layers.start == 0, layers.stop == model.config.layers
        copied: dict[int, object] = {}  # shared, so that a weight tied within the stage stays tied
        if self.is_first:
            self.embed = deepcopy(model.embed, copied)
        self.blocks = nn.ModuleDict({str(i): deepcopy(model.blocks[i], copied) for i in layers})
        if self.is_last:
            self.norm = deepcopy(model.norm, copied)
            self.head = deepcopy(model.head, copied)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_first:
            x = self.embed(x)
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x)) if self.is_last else x


def make_stage(model: GPT, index: int, count: int) -> Stage:
    """Stage `index` of `count`. Layers that do not divide evenly go to the later stages."""
    layers = model.config.layers
    if count > layers:
        raise ValueError(
            f"{layers} layers cannot fill {count} stages: use GPTConfig.fitting(stages={count})"
        )
    return Stage(model, range(index * layers // count, (index + 1) * layers // count))


def sum_tied_gradients(stages: Sequence[Stage], mesh: DeviceMesh) -> None:
    """Give both copies of a tied embedding the sum of their gradients.

    `stages` are this rank's. The first stage is on the first rank of the one-dimensional `mesh`,
    and the last stage on that same rank or on the last.
    """
    weights = [
        stage.embed.tokens.weight if stage.is_first else stage.head.weight
        for stage in stages
        if stage.config.tied and stage.is_first != stage.is_last
    ]
    gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
    if len(gradients) == 2:
        gradients[1].copy_(gradients[0].add_(gradients[1]))
    elif gradients:
        ranks = mesh.mesh.tolist()
        peer = ranks[-1] if dist.get_rank() == ranks[0] else ranks[0]
        ours, theirs = gradients[0].contiguous(), gradients[0].new_empty(gradients[0].shape)
        exchange = [
            dist.P2POp(dist.isend, ours, peer, mesh.get_group()),
            dist.P2POp(dist.irecv, theirs, peer, mesh.get_group()),
        ]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
        gradients[0].add_(theirs)
