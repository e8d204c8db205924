"""Context parallelism for the GPT: every rank has the same weights, and some of the positions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pytest_distparallel.suites.context_parallel.split import Split
from pytest_distparallel.suites.gpt.data import Batch, token_loss
from pytest_distparallel.suites.gpt.model import GPT, Attention
from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.mappings import SEQUENCE, all_reduce


def shard_context(model: GPT, split: Split, attention: Callable[..., Tensor]) -> None:
    """In place, before or after tensor parallelism. The model then takes this rank's tokens."""
    model.embed.locate = lambda tokens: split.own_positions.to(tokens.device)
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend = partial(attention, split)


def own_batch(batch: Batch, split: Split) -> Batch:
    """Targets are shifted before the cut, since a chunk's last one is in the next chunk."""
    return Batch(split.take(batch.tokens, SEQUENCE), split.take(batch.targets, SEQUENCE))


def own_loss(model: nn.Module, batch: Batch, split: Split) -> Tensor:
    """This rank's term of the whole batch's loss."""
    own = own_batch(batch, split)
    return token_loss(model(own.tokens), own.targets, batch.count)


def sum_gradients(model: nn.Module, group: ProcessGroup) -> None:
    """The ranks of `group` hold the same shard of a DTensor, so its local parts add up."""
    mappings.sum_gradients(model.parameters(), group)


def backward(model: nn.Module, batch: Batch, split: Split) -> Tensor:
    """Give every rank the whole batch's gradients, and return its loss."""
    loss = own_loss(model, batch, split)
    loss.backward()
    sum_gradients(model, split.group)
    return all_reduce(loss.detach(), split.group)
