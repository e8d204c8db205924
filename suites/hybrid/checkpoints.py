"""Saves a training run under one layout, and resumes it under any."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from pytest_distparallel.suites.hybrid.training import Trainer

# Keyed by each weight's name, since its place in an optimizer depends on the layout.
_OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True, strict=False)


def save(trainer: Trainer, folder: Path) -> None:
    dcp.save(_state(trainer), checkpoint_id=folder)


def load(trainer: Trainer, folder: Path, group: ProcessGroup | None = None) -> None:
    """Give `group` if the trainer runs on only some of the ranks."""
    state = _state(trainer)
    dcp.load(state, checkpoint_id=folder, process_group=group)
    for stage, optimizer in zip(trainer.stages, trainer.optimizers, strict=True):
        set_state_dict(
            stage,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=_OPTIONS,
        )


def _state(trainer: Trainer) -> dict[str, dict[str, Any]]:
    state: dict[str, dict[str, Any]] = {"model": {}, "optimizer": {}}
    for stage, optimizer in zip(trainer.stages, trainer.optimizers, strict=True):
        weights, moments = get_state_dict(stage, optimizer, options=_OPTIONS)
        state["model"] |= weights
        state["optimizer"] |= moments
    return state
