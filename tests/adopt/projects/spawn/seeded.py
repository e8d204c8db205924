"""torch's workers import this module afresh, and so go on from its seeds."""

import random

import numpy
import torch
import torch.multiprocessing as mp

random.seed(1)
numpy.random.seed(2)
torch.manual_seed(3)
FIRST = torch.rand(1)


def check(rank):
    assert random.random() == random.Random(1).random()
    assert numpy.random.rand() == numpy.random.RandomState(2).rand()
    assert torch.rand(1) == torch.rand(2, generator=torch.Generator().manual_seed(3))[1]


def test_seeds_at_import_hold():
    mp.spawn(check)
