"""Mistakes that ranks which are all alike hide, each with its twin. For two ranks."""

import os
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

twins = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "twin"])


def gathered(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


@pytest.fixture(scope="session")
def dataset():
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)


def test_seeded_by_a_fixture(world, dataset):
    """The next test does not use it, and so must not get its seeds."""
    assert len(set(gathered(random.random()))) == 1


@twins
@pytest.mark.parametrize(
    "draw",
    [random.random, numpy.random.rand, lambda: torch.rand(()).item()],
    ids=["random", "numpy", "torch"],
)
def test_broadcast(world, draw, faulty):
    weights = [draw()]
    if not faulty:
        dist.broadcast_object_list(weights)
    assert gathered(weights) == [weights] * world.size


@twins
def test_set_order(world, faulty):
    names = {"loss", "accuracy", "tokens", "norm", "perplexity", "lr"}
    for name in names if faulty else sorted(names):
        assert gathered(name) == [name] * world.size


@twins
def test_layer_drop(world, faulty):
    coin, model = (
        random if faulty else random.Random(7),
        nn.ModuleList(nn.Linear(2, 2) for _ in range(8)),
    )
    for layer in model:
        fully_shard(layer, mesh=world.mesh(dp=-1))
    model.forward = lambda x: [layer(x) for layer in coin.sample(list(model), 4)]
    model(torch.ones(2))


@pytest.mark.parametrize("pair", {("a", 1), ("b", 2), ("c", 3), ("d", 4)})
@pytest.mark.parametrize("drawn", [[random.random()]])
def test_parameters_are_the_same(world, pair, drawn):
    assert gathered([pair, drawn]) == [[pair, drawn]] * world.size


class TestSeededOnPurpose:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def seed(cls):
        torch.manual_seed(5)

    def test_a_wider_fixture_keeps_its_seed(self, world):
        assert len(set(gathered(torch.rand(()).item()))) == 1


def test_record(world):
    with open(f"draws{world.rank}", "a") as file:
        print(os.environ.get("PYTHONHASHSEED"), hash("a"), random.random(), file=file)
