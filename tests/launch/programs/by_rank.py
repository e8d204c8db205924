"""Its collection depends on the rank."""

import os
import random

import numpy
import torch
import torch.distributed as dist
from saving import assert_alike, save

COPY, LOCAL_RANK = dict(os.environ), dist.get_node_local_rank(fallback_rank=0)
torch.manual_seed(10 + LOCAL_RANK)
numpy.random.seed(3)
DRAWN = random.random()


def test_own_seed_holds(world):
    save(f"torch{world.rank}", str(torch.rand(3)))


def test_shared_seed_holds(world):
    save(f"numpy{world.rank}", str(numpy.random.rand(3)))


def test_drawn_at_import(world):
    assert_alike(DRAWN)


def test_copy_of_the_environment(world):
    assert COPY.get("RANK", "0") == "0"


def test_read_through_torch(world):
    assert LOCAL_RANK == 0
