"""Treating DTensors and plain tensors alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


@torch.no_grad()
def local(tensor: Any) -> Tensor:
    """What this rank holds of it, to read or to write in place."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
