"""Private names of torch that looking into a model needs: its modules, wrappers and operators."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._library.custom_ops import CustomOpDef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as unwatched

__all__ = ["CustomOpDef", "TorchDispatchMode", "unwatched"]

# Where torch.compile and checkpoint_wrapper keep the module they wrap.
WRAPPED_UNDER = ("_orig_mod", "_checkpoint_wrapped_module")
SOFTMAXES = {torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default}
GROUPED_PRODUCT = "aten._grouped_mm.default"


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
def plain_flex_attention() -> Iterator[None]:
    """Flex attention runs as torch's dense formula, which has gradients on any device."""
    from torch._higher_order_ops.flex_attention import math_attention

    module = vars(importlib.import_module("torch.nn.attention.flex_attention"))
    patches = {
        "flex_attention_hop": math_attention,
        "_validate_device": lambda *tensors: None,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
    }
    originals = {name: module[name] for name in patches if name in module}
    module.update({name: patches[name] for name in originals})
    try:
        yield
    finally:
        module.update(originals)
