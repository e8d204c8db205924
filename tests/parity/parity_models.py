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


class Mixture(nn.Module):
    """Top-2 of 8 stacked experts. `lean` tips the router's scores, as another rounding would."""

    def __init__(self, route=lambda scores: scores.topk(2)):
        super().__init__()
        self.embed, self.router = nn.Linear(16, 16), nn.Linear(16, 8, bias=False)
        self.experts = nn.Parameter(torch.empty(8, 16, 16))
        self.route, self.lean = route, 0.0

    def forward(self, x):
        hidden = self.embed(x).tanh()
        weights, chosen = self.route(self.router(hidden).softmax(-1) + self.lean)
        return torch.einsum("tk,tkij,tj->ti", weights, self.experts[chosen], hidden)


def make_mixture(dtype=torch.float32, tokens=64, seed=0, tied=False, **options):
    """With `tied`, experts 1 and 2 score alike, to within rounding."""
    model, generator = Mixture(**options), torch.Generator().manual_seed(seed + 1000)
    randomize(model, seed)
    if tied:
        jitter = 1e-7 * torch.randn(16, generator=generator)
        model.router.weight.data[2] = model.router.weight.data[1] + jitter
    return model.to(dtype), torch.randn(tokens, 16, generator=generator).to(dtype)
