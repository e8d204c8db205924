"""Averages the gradients of a model whose experts are sharded.

Dense gradients are summed over all the ranks that share the batch. An expert has already seen
the tokens of its whole `ep` group, so its gradient is summed over `dp` alone. Both are divided by
the number of ranks that share the batch.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from pytest_distparallel.suites.expert_parallel.meshes import Meshes
from pytest_distparallel.suites.gpt.dtensors import local
from pytest_distparallel.suites.gpt.experts import mixtures


def ddp(model: nn.Module, meshes: Meshes) -> nn.Module:
    """DDP has one group, so it is told to leave the experts alone, and hooks reduce those."""
    experts = expert_weights(model)
    for weight in experts.values():
        weight.register_hook(partial(reduce_expert_gradient, meshes=meshes))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(experts))
    return DistributedDataParallel(model, process_group=meshes.batch.get_group())


def reduce_expert_gradient(gradient: Tensor, meshes: Meshes) -> Tensor:
    total = gradient.contiguous() / meshes.batch.size()
    dist.all_reduce(local(total), group=meshes.dp.get_group())
    return total


def fsdp2(model: nn.Module, meshes: Meshes) -> nn.Module:
    for mixture in mixtures(model):
        # FSDP2 refuses a ModuleList, so separate experts are wrapped one by one.
        for module in list(mixture.experts.children()) or [mixture.experts]:
            divide_further(_fully_shard(module, meshes.dp), meshes.ep.size())
    return _fully_shard(model, meshes.batch)


def divide_further(module: FSDPModule, divisor: int) -> None:
    # On a mesh of one rank, torch can apply `set_gradient_divide_factor` twice.
    def divide(gradients: Tensor) -> None:
        gradients.div_(divisor)

    module.set_all_reduce_hook(divide)


def _fully_shard(module: nn.Module, mesh: DeviceMesh) -> Any:
    sharded = fully_shard(module, mesh=mesh)
    # Before torch 2.9, gloo's reduce-scatter sums when it is asked to average.
    sharded.set_force_sum_reduction_for_comms(True)
    return sharded


def expert_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if ".experts." in name}
