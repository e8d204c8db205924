"""Has `torch.compile` run on the device, for which Inductor would write Triton kernels."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from pytest_distparallel.compat.interception import once_imported
from pytest_distparallel.compat.patches import Patch, Where

_INDUCTOR = Patch(
    Where.SIM,
    "Inductor's `compile_fx`",
    "A graph with tensors on the device is traced as usual, and run with no generated kernel",
)
_STAND_IN = "aot_eager"


class StandInWarning(UserWarning):
    """Something other than what a GPU would run has taken its place."""


def stand_in_for_inductor(device_type: str) -> None:
    def patch(module: Any) -> None:
        compile_fx = module.compile_fx

        @functools.wraps(compile_fx)
        def compile_or_stand_in(graph: Any, inputs: Any, *rest: Any, **keywords: Any) -> Any:
            if not _uses(device_type, graph, inputs):
                return compile_fx(graph, inputs, *rest, **keywords)
            _tell(f"{_STAND_IN} stands in for Inductor on the simulated device")
            return torch._dynamo.lookup_backend(_STAND_IN)(graph, inputs)

        _INDUCTOR.set(module, "compile_fx", compile_or_stand_in)

    once_imported("torch._inductor.compile_fx", patch)


def _uses(device_type: str, graph: torch.fx.GraphModule, inputs: Any) -> bool:
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    nodes = (node for part in parts for node in part.graph.nodes)
    values = [*inputs, *(node.meta.get(key) for node in nodes for key in ("example_value", "val"))]
    return any(isinstance(v, torch.Tensor) and v.device.type == device_type for v in values)


def _tell(text: str) -> None:
    """A suite that makes errors of warnings is told too, and goes on."""
    try:
        warnings.warn(text, StandInWarning, stacklevel=1)
    except StandInWarning as warning:
        warnings.showwarning(warning, StandInWarning, __file__, 0)
