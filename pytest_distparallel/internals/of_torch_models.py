"""Private names of torch that looking into a model needs: its modules, wrappers and operators."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["WRAPPED_UNDER", "TorchDispatchMode", "children_of", "is_replicated"]

# Where torch.compile and checkpoint_wrapper keep the module they wrap.
WRAPPED_UNDER = ("_orig_mod", "_checkpoint_wrapped_module")


def children_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each child under every name it has. `named_children()` omits second names."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def is_replicated(module: nn.Module) -> bool:
    """The composable replicate() marks a module by mixing in a class that it does not export."""
    return any(base.__name__ == "DDP" for base in type(module).__mro__)
