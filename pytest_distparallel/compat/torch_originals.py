"""torch as it was before any test ran. originals.py says why, and what a copy is good for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from pytest_distparallel.compat.originals import copy_of

__all__ = ["dist", "torch"]

if not TYPE_CHECKING:
    torch, dist = copy_of(torch, "accelerator", "autograd", "compiler"), copy_of(dist)
