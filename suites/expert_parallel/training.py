"""The model, batch and loss of the expert-parallel tests, and the parts of a training step."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pytest_distparallel.suites.expert_parallel.data_parallel import expert_weights
from pytest_distparallel.suites.expert_parallel.meshes import Meshes
from pytest_distparallel.suites.gpt.data import Batch, make_batch
from pytest_distparallel.suites.gpt.dtensors import local
from pytest_distparallel.suites.gpt.experts import Mixture, MoEStage, make_moe_stage, moe_loss
from pytest_distparallel.suites.gpt.model import GPT, GPTConfig, randomize
from pytest_distparallel.suites.megatron.mappings import all_reduce
from pytest_distparallel.suites.megatron.training import clip_factor
from pytest_distparallel.world import World

BALANCE_COEFFICIENT = 0.5
"""Far more than in training, so that neither loss drowns the other in a router's gradient."""


def make_moe_gpt(
    world: World, *, stacked: bool = False, seed: int = 0, dtype: torch.dtype = torch.float32
) -> GPT:
    """The same on every rank. Every layer has two experts a rank, and at least four."""
    model = GPT(GPTConfig(dtype=dtype))
    for block in model.blocks:
        block.mlp = Mixture(model.config, 2 * max(2, world.size), stacked=stacked)
    randomize(model, seed)
    return model.to(world.device, dtype)


def model_and_batch(
    world: World, *, stacked: bool = False, seed: int = 0, dtype: torch.dtype = torch.float32
) -> tuple[MoEStage, Batch]:
    """The whole model, and a batch that gives the first rank one row more than the others."""
    model = make_moe_stage(make_moe_gpt(world, stacked=stacked, seed=seed, dtype=dtype), 0, 1)
    return model, make_batch(model.config, world.device, 2 * max(2, world.size) + 1, seed)


def share_of_loss(output: tuple[Tensor, Tensor], targets: Tensor, count: float) -> Tensor:
    return moe_loss(output, targets, count, coefficient=BALANCE_COEFFICIENT)


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    """Cross-entropy, and the loss that balances the experts over this whole batch."""
    return share_of_loss(model(batch.tokens), batch.targets, batch.count)


def own_rows(batch: Batch, meshes: Meshes) -> Batch:
    return batch.split(meshes.batch.size())[meshes.batch.get_local_rank()]


def average(loss: Tensor, meshes: Meshes) -> Tensor:
    return all_reduce(loss.detach(), meshes.batch.get_group()) / meshes.batch.size()


def backward(model: nn.Module, batch: Batch, meshes: Meshes) -> Tensor:
    """Leaves the whole batch's gradients on a wrapped model, and returns that batch's loss."""
    rows = own_rows(batch, meshes)
    # The wrappers average over the ranks, whose shares of the loss should add up.
    loss = share_of_loss(model(rows.tokens), rows.targets, batch.count / meshes.batch.size())
    loss.backward()
    return average(loss, meshes)


def gradient_norm(model: nn.Module, meshes: Meshes) -> Tensor:
    """Under `ddp`, where a rank has all the dense gradients and its own experts'."""
    experts = expert_weights(model)
    dense = [weight for name, weight in model.named_parameters() if name not in experts]
    return (squares(dense) + all_reduce(squares(experts.values()), meshes.ep.get_group())).sqrt()


def squares(weights: Iterable[Tensor]) -> Tensor:
    return torch.stack([gradient.float().square().sum() for gradient in _gradients(weights)]).sum()


def clip(model: nn.Module, max_norm: float, meshes: Meshes) -> Tensor:
    """Clips the global gradient norm, and returns what it was."""
    norm = gradient_norm(model, meshes)
    factor = clip_factor(norm, max_norm)
    for gradient in _gradients(model.parameters()):
        gradient.mul_(factor)
    return norm


def _gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    return [local(weight.grad) for weight in weights if weight.grad is not None]
