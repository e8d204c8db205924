"""The ways to train a stage, sharded for tensor parallelism or not, on several slices of data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from pytest_distparallel import unsupported
from pytest_distparallel.suites.gpt.staging import Stage

Wrap = Callable[[Stage, DeviceMesh], nn.Module]
"""Returns the module to call. The stage itself keeps the weights, and gets the gradients."""


class LocalShards(nn.Module):
    """Shows DDP a stage's DTensors as plain parameters that share their memory.

    DDP cannot reduce DTensors. Its own way round that takes the parameters out of the module at
    the first forward pass, where neither a pipeline nor a checkpoint can find them.
    """

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self._weights: dict[str, Any] = dict(stage.named_parameters())
        self._call = partial(torch.func.functional_call, stage)
        with torch.no_grad():
            self.shards = nn.ParameterList(w.to_local().detach() for w in self._weights.values())

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self._weights.items(), self.shards, strict=True)
        return self._call({name: _like(weight, shard) for (name, weight), shard in pairs}, x)

    def hand_over_gradients(self) -> None:
        for weight, shard in zip(self._weights.values(), self.shards, strict=True):
            weight.grad, shard.grad = _like(weight, shard.grad), None


def _like(weight: DTensor, shard: Tensor) -> DTensor:
    return DTensor.from_local(
        shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


def ddp(stage: Stage, mesh: DeviceMesh) -> nn.Module:
    is_sharded = isinstance(next(stage.parameters()), DTensor)
    module = LocalShards(stage) if is_sharded else stage
    return DistributedDataParallel(module, process_group=mesh.get_group())


def fsdp2(stage: Stage, mesh: DeviceMesh, **options: Any) -> nn.Module:
    for module in (*stage.blocks.values(), stage):
        fully_shard(module, mesh=mesh, **options)
    return stage


def replicate(stage: Stage, mesh: DeviceMesh) -> nn.Module:
    """Whole replicas, as with DDP, but built on FSDP2."""
    try:
        source = import_module("torch.distributed._composable.replicate_with_fsdp")
    except ImportError:
        unsupported("this torch has no replicate() built on FSDP2")
    for module in (*stage.blocks.values(), stage):
        source.replicate(module, mesh=mesh)
    return stage
