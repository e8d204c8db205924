"""Private names of torch that looking into a model needs: its modules, wrappers and operators."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._library.custom_ops import CustomOpDef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as unwatched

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


@contextmanager
def plain_higher_order_operators() -> Iterator[None]:
    """Without the compiler, flex attention runs as torch's dense formula and `cond` as an `if`."""
    from torch._higher_order_ops.flex_attention import math_attention

    flex = vars(importlib.import_module("torch.nn.attention.flex_attention"))
    cond = vars(importlib.import_module("torch._higher_order_ops.cond"))
    patches: list[tuple[dict[str, Any], str, object]] = [
        (flex, "flex_attention_hop", math_attention),
        (flex, "_validate_device", lambda *tensors: None),
        (flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True),
        (cond, "cond_op", lambda test, yes, no, operands: (yes if test else no)(*operands)),
    ]
    with ExitStack() as undoing:
        for module, name, replacement in patches:
            if name in module:
                undoing.callback(module.update, {name: module[name]})
                module[name] = replacement
        yield
