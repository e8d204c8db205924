"""Checking the arguments of `Reference` and its methods."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.names import is_data_parallel
from pytest_distparallel.parity.values import inputs_in


def group_of(group: object) -> dist.ProcessGroup | None:
    if isinstance(group, DeviceMesh) and group.ndim == 1 and group.get_coordinate() is not None:
        return group.get_group()
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    raise CannotCompare(
        f"group={group!r} is not a process group or a one-dimensional mesh that has this rank: "
        "make the Reference only on the group's own ranks"
    )


FROM_SHARDED = "Reference.from_sharded(model, make_model, batch, loss_fn)"


def validate(
    model: object, batch: object, loss_fn: object, compute_dtype: object, truth: object
) -> None:
    if not isinstance(model, nn.Module):
        raise CannotCompare(f"Reference needs an nn.Module first, not {type(model).__name__}")
    if not callable(loss_fn):
        raise CannotCompare("Reference needs a function third: Reference(model, batch, loss_fn)")
    if not isinstance(truth, nn.Module | None):
        raise CannotCompare(f"truth= must be an nn.Module, not {type(truth).__name__}")
    if compute_dtype is not None and not (
        isinstance(compute_dtype, torch.dtype) and compute_dtype.is_floating_point
    ):
        raise CannotCompare(
            f"compute_dtype={compute_dtype!r} is not a floating-point dtype such as torch.bfloat16"
        )
    if is_data_parallel(model):
        raise CannotCompare(
            "the model is already wrapped: make the Reference before DDP or FSDP, "
            f"or use {FROM_SHARDED}"
        )
    tensors = chain(
        model.named_parameters(),
        model.named_buffers(),
        inputs_in(batch),
        () if truth is None else truth.named_parameters("truth"),
    )
    for name, tensor in tensors:
        if isinstance(tensor, DTensor):
            raise CannotCompare(
                f"{name} is already sharded: make the Reference before sharding, "
                f"or use {FROM_SHARDED}"
            )
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CannotCompare(
                f"{name} has no values yet: initialise it before the Reference, "
                f"or shard and initialise it and then use {FROM_SHARDED}"
            )


def validate_trainer(optimizer: object, step: object, max_norm: float | None) -> None:
    if step is None and not callable(optimizer):
        raise CannotCompare(
            "optimizer must be a function that builds one, "
            "as in lambda model: torch.optim.SGD(model.parameters(), lr=0.1); or pass step="
        )
    if step is not None and not callable(step):
        raise CannotCompare(
            f"step={step!r} must be a function of the model; the number of steps is steps="
        )
    given = {"optimizer": optimizer, "max_norm": max_norm}
    if step is not None and (extra := [name for name, v in given.items() if v is not None]):
        raise CannotCompare(f"step= does its own optimizing and clipping: leave out {extra[0]}=")
    if max_norm is not None and not max_norm > 0:
        raise CannotCompare(f"max_norm={max_norm!r} must be positive, or None for no clipping")


def count_steps(steps: int | None, batches: Sequence[Any] | None) -> int:
    if steps is not None and (type(steps) is not int or steps < 1):
        raise CannotCompare(f"steps={steps!r} must be a positive integer")
    if batches is None:
        return steps or 1
    if not isinstance(batches, (list, tuple)) or not batches or steps not in (None, len(batches)):
        raise CannotCompare("batches= must be a list with one whole batch for each step")
    return len(batches)
