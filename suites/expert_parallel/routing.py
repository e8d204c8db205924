"""Forces tokens onto experts or away from them, and counts where they went."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from pytest_distparallel.suites.gpt.data import Batch
from pytest_distparallel.suites.gpt.experts import mixtures

ALWAYS, NEVER = 2.0, -2.0
"""Preferences that outweigh any score, since scores lie between 0 and 1."""


def steer(model: nn.Module, preferences: dict[int, float]) -> None:
    """Sets the preference for some experts, by index, in every layer."""
    for mixture in mixtures(model):
        for index, preference in preferences.items():
            mixture.preference[index] = preference


@torch.no_grad()
def loads(model: nn.Module, batch: Batch) -> Tensor:
    """The number of tokens by layer and expert."""
    counted: list[Tensor] = []
    hooks = [
        mixture.loads.register_forward_hook(lambda _, args, output: counted.append(output))
        for mixture in mixtures(model)
    ]
    model(batch.tokens)
    for hook in hooks:
        hook.remove()
    return torch.stack(counted)
