"""What each rank holds of the parameters that `FullyShardedDataParallel` flattens and cuts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from pytest_distparallel.compat.originals import sys


@dataclass(frozen=True)
class FlatShard:
    """This rank's run of one parameter's elements, which may be empty."""

    module: nn.Module
    name: str
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    """Those whose runs make up the parameter, in order."""
    value: Tensor
    trained: Tensor
    """What has the gradient and the optimizer's state: the parameter, or the flat one."""
    span: slice
    """Where the run lies in `trained`."""
    summoned: Tensor | None
    """The whole parameter, inside `summon_full_params`."""


def is_wrapper(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_flattened(tensor: Tensor) -> bool:
    """Whether it is a flat parameter, a part of one or a view of one."""
    return any(getattr(each, "_fsdp_flattened", False) for each in (tensor, tensor._base))


def flat_shards(model: nn.Module) -> Iterator[FlatShard]:
    """Without communicating, unlike `state_dict()`, whose gather would hide a rank's mistake."""
    wrapper: Any
    for wrapper in filter(is_wrapper, model.modules()):
        if (handle := wrapper._handle) is None:
            continue
        flat, ranks = handle.flat_param, [dist.get_rank()]
        if handle.uses_sharded_strategy:
            ranks = dist.get_process_group_ranks(handle.process_group)
        # It is set at the first forward pass, after which `flat` may be whole for a while.
        local = getattr(flat, "_local_shard", flat).detach()
        is_summoned = handle._training_state.name == "SUMMON_FULL_PARAMS"
        places = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        for index, (place, shape, share) in enumerate(places):
            start = share.offset_in_shard or 0
            span = slice(start, start + (share.numel_in_shard or 0))
            trained = (flat, span) if flat._params is None else (flat._params[index], slice(None))
            owner = place.module, place.param_name
            whole = getattr(*owner) if is_summoned else None
            yield FlatShard(*owner, tuple(shape), tuple(ranks), local[span], *trained, whole)
