"""conftest.py, which no worker imports."""

import os

import torch

# The first call sizes a pool of threads, and any more than one would have the ranks spawned.
torch.set_num_threads(1)
torch.set_default_dtype(torch.float64)
torch.manual_seed(11)
os.environ["SET_BY_CONFTEST"] = "inherited"


def pytest_configure():
    torch.use_deterministic_algorithms(True)
    torch.patched_by_a_hook = lambda: None
