"""Megatron-LM's paired collectives: one runs forward, and its partner runs backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.gpt.dtensors import local

SEQUENCE, FEATURES = 1, -1

Step = Callable[[Tensor, ProcessGroup], Tensor]


def identity(x: Tensor, group: ProcessGroup) -> Tensor:
    return x


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def own_slice(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    return _slices(x, group, dim)[group.rank()]


def all_gather(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    slices = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(slices, x.contiguous(), group=group)
    return torch.cat(slices, dim)


def reduce_scatter(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    slices = _slices(x, group, dim)
    total = x.new_empty(slices[0].shape)
    dist.reduce_scatter(total, slices, group=group)
    return total


def sum_gradients(parameters: Iterable[Tensor], group: ProcessGroup, scale: float = 1) -> None:
    """In place, with one collective for them all."""
    gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return
    total = all_reduce(torch.cat([gradient.flatten() for gradient in gradients]), group) * scale
    for gradient, part in zip(gradients, total.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


def enter(x: Tensor, group: ProcessGroup) -> Tensor:
    """Each rank goes on to use `x` in its own way, so the gradients add up."""
    return _Pair.apply(x, group, identity, all_reduce)


def leave(x: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of the ranks' terms."""
    return _Pair.apply(x, group, all_reduce, identity)


def split(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """This rank's slice of what all ranks hold."""
    return _Pair.apply(x, group, partial(own_slice, dim=dim), partial(all_gather, dim=dim))


def gather(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """The ranks' slices joined, for all to use in the same way."""
    return _Pair.apply(x, group, partial(all_gather, dim=dim), partial(own_slice, dim=dim))


def enter_from_sequence(x: Tensor, group: ProcessGroup) -> Tensor:
    """`gather` along the sequence and then `enter`, with one collective each way."""
    forward, backward = partial(all_gather, dim=SEQUENCE), partial(reduce_scatter, dim=SEQUENCE)
    return _Pair.apply(x, group, forward, backward)


def leave_to_sequence(x: Tensor, group: ProcessGroup) -> Tensor:
    """`leave` and then `split` along the sequence, with one collective each way."""
    forward, backward = partial(reduce_scatter, dim=SEQUENCE), partial(all_gather, dim=SEQUENCE)
    return _Pair.apply(x, group, forward, backward)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, forward: Step, backward: Step) -> Tensor:
        ctx.group, ctx.step = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.step(gradients[0], ctx.group), None, None, None


def _slices(x: Tensor, group: ProcessGroup, dim: int) -> list[Tensor]:
    if x.shape[dim] % group.size():
        raise ValueError(
            f"{group.size()} ranks cannot share dimension {dim} of {tuple(x.shape)} equally: "
            f"make it a multiple of {group.size()}"
        )
    return [part.contiguous() for part in x.chunk(group.size(), dim)]
