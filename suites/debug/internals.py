"""The private names behind torch's debugging tools."""

from __future__ import annotations

import importlib
import pickle
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "TorchDispatchMode", "functional_collectives"]


def find_debug_mode() -> Any:
    """The DebugMode class, or None if this torch has none that can hash tensors."""
    try:
        found = importlib.import_module("torch.utils._debug_mode").DebugMode
    except ImportError:
        return None
    return found if hasattr(found, "check_hash_mismatches") else None


def import_what_debug_mode_needs() -> None:
    if find_debug_mode():
        importlib.import_module("torch._inductor.lowering")


def decomposed_graphs(model: nn.Module, x: Tensor) -> list[fx.GraphModule]:
    """Run a forward and a backward pass as DTensor's coverage tool does, and return its graphs."""
    from torch.distributed.tensor.debug import _op_coverage

    # The tool never empties this list, and fails unless it ends with two graphs.
    _op_coverage.graphs.clear()
    return list(_op_coverage.get_inductor_decomp_graphs(model, (x,), {}))


def flight_records(device: torch.device, *, stacks: bool = False) -> list[dict[str, Any]]:
    """What the recorder of the default group's backend holds, oldest first."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    c10d: Any = torch._C._distributed_c10d
    # A backend keeps its own recorder or shares the generic one.
    dump = getattr(c10d, f"_dump_{backends[device.type]}_trace", None) or c10d._dump_fr_trace
    return pickle.loads(dump(includeStackTraces=stacks)).get("entries", [])
