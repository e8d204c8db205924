"""Tensor and data parallelism for an MLP, on plain collectives."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

# The dimension along which each weight is cut. Every rank holds all of `down.bias`.
CUTS = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class ShardedMLP(nn.Module):
    """This rank's share of the hidden units of `whole`, which must be the same on every rank."""

    def __init__(self, whole: MLP, group: ProcessGroup) -> None:
        super().__init__()
        self.group = group
        self.up, self.down = nn.ParameterDict(), nn.ParameterDict()
        for name, weight in whole.state_dict().items():
            if name in CUTS:
                weight = weight.tensor_split(group.size(), CUTS[name])[group.rank()]
            layer, kind = name.split(".")
            getattr(self, layer)[kind] = nn.Parameter(weight.clone())

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(_Enter.apply(x, self.group), self.up["weight"], self.up["bias"]))
        # The bias comes after the sum, which would count it once for each rank.
        return _Leave.apply(F.linear(hidden, self.down["weight"]), self.group) + self.down["bias"]


class _Enter(torch.autograd.Function):
    """Each rank goes on to use `x` in its own way, so the gradients add up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _sum(gradients[0], ctx.group), None


class _Leave(torch.autograd.Function):
    """The ranks' terms add up, so each has the gradient of the sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        return _sum(x, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def average_gradients(model: nn.Module, group: ProcessGroup) -> None:
    """In place, with one collective for them all."""
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    mean = _sum(torch.cat([gradient.flatten() for gradient in gradients]), group) / group.size()
    for gradient, part in zip(gradients, mean.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


def save(model: ShardedMLP, folder: Path) -> None:
    """Write a file for each rank into an empty folder. Returns when all of them are there."""
    shard = {name: weight.cpu() for name, weight in model.state_dict().items()}
    torch.save(shard, folder / f"{model.group.rank():05}.pt")
    dist.barrier(model.group)


def load(folder: Path, group: ProcessGroup) -> ShardedMLP:
    """The saved model, on the CPU, cut anew for a group of any size."""
    shards = [torch.load(file) for file in sorted(folder.glob("*.pt"))]
    joined = {name: torch.cat([shard[name] for shard in shards], dim) for name, dim in CUTS.items()}
    whole = MLP(*joined["down.weight"].shape)
    whole.load_state_dict(shards[0] | joined)
    return ShardedMLP(whole, group)


def survivors(watch: ProcessGroup) -> ProcessGroup:
    """A new group of the ranks of `watch` that are alive. None may die during the call.

    `watch` is a gloo group: a device's collective that needs a dead rank would lose the device.
    """
    alive = [rank for rank in dist.get_process_group_ranks(watch) if _answers(rank, watch)]
    return dist.new_group(alive, use_local_synchronization=True)


def _answers(peer: int, watch: ProcessGroup) -> bool:
    ping = torch.zeros(1)
    try:
        # The lower rank speaks first, so that no two wait for each other.
        if dist.get_rank() < peer:
            dist.send(ping, peer, watch)
            dist.recv(ping, peer, watch)
        elif dist.get_rank() > peer:
            dist.recv(ping, peer, watch)
            dist.send(ping, peer, watch)
    except RuntimeError:
        return False
    return True
