"""Values from the sharded run, kept to see whether another run of the reference explains them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_distparallel.parity.measures import distance
from pytest_distparallel.parity.unsharded.programs import Results


@dataclass(frozen=True)
class Sample:
    """`value` should lie within `allowed` of `results[name].reshape(shape)[where]`."""

    name: str
    shape: torch.Size
    where: Any
    value: Tensor
    allowed: float

    def error(self, results: Results) -> float:
        truth = results.get(self.name)
        if truth is None or truth.numel() != self.shape.numel():
            return distance(self.value, torch.zeros_like(self.value, dtype=torch.float64))
        return distance(self.value, truth.reshape(self.shape)[self.where])
