"""Private names of torch that looking into a model needs: its modules, wrappers and operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._library.custom_ops import CustomOpDef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as unwatched

from pytest_distparallel.compat.originals import sys

__all__ = ["CustomOpDef", "TorchDispatchMode", "unwatched"]

# Where torch.compile, checkpoint_wrapper, FSDP1 and Lightning's Fabric keep the module they wrap.
WRAPPED_UNDER = (
    *("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
    *("_forward_module", "_original_module"),
)
GROUPED_PRODUCT = "aten._grouped_mm.default"
UNSCALE = "aten._amp_foreach_non_finite_check_and_unscale_.default"
UPDATE_SCALE = "aten._amp_update_scale_.default"
SOFTMAXES = {torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default}


def children_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each child under every name it has. `named_children()` omits second names."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def is_replicated(module: nn.Module) -> bool:
    """The composable replicate() marks a module by mixing in a class that it does not export."""
    return any(base.__name__ == "DDP" for base in type(module).__mro__)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """torch's own definition of an operator in terms of simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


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


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_flattened(tensor: Tensor) -> bool:
    """Whether it is a flat parameter, a part of one or a view of one."""
    return any(getattr(each, "_fsdp_flattened", False) for each in (tensor, tensor._base))


def flat_shards(model: nn.Module) -> Iterator[FlatShard]:
    """Without communicating, unlike `state_dict()`, whose gather would hide a rank's mistake."""
    wrapper: Any
    for wrapper in filter(is_fsdp1_wrapper, model.modules()):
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
