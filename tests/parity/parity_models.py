"""Small models for the oracle's own tests."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from pytest_distparallel.suites.gpt.model import randomize


def make_mlp(dtype=torch.float32, hidden=12):
    """Its parameters are up.weight, up.bias, down.weight and down.bias."""
    model = nn.Sequential()
    model.up, model.activation, model.down = nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 3)
    randomize(model)
    return model.to(dtype)


def make_rows(dtype=torch.float32, rows=8, seed=0):
    return torch.randn(rows, 5, generator=torch.Generator().manual_seed(seed)).to(dtype)


def squares(model, x):
    return model(x).float().square().mean()


def backward(model, x, loss_fn=squares):
    loss = loss_fn(model, x)
    loss.backward()
    return loss


def fsdp(model, mesh, compute_dtype=None):
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(compute_dtype))
    # Asked to average, gloo's reduce-scatter sums in torch 2.8.
    model.set_force_sum_reduction_for_comms(True)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)
