"""Shards a Hugging Face model for tensor-parallel inference, or says why it cannot.

`parallelize_module` alone only warns about a key that matches nothing, and it cuts through heads
without complaint. So everything is checked first, from what every rank knows alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pytest_distparallel.suites.models.families import PLANS, UNSUPPORTED, Plan
from pytest_distparallel.suites.models.fused import by_rank

_HEAD_COUNTS = {"num_attention_heads": "heads", "num_key_value_heads": "key-value heads"}


class CannotShard(ValueError):
    """Raised before any collective and before any change to the model."""


class DoesNotDivide(CannotShard):
    """The model could be sharded over another number of ranks."""


def shard(model: nn.Module, mesh: DeviceMesh, plan: Plan | None = None) -> None:
    """Shard in place, with no communication. Every rank must hold the same weights."""
    if mesh.ndim != 1:
        raise CannotShard(f"the mesh has {mesh.ndim} dimensions: pass one, as in mesh['tp']")
    ranks = mesh.size()
    plan = checked_plan(model, ranks, plan)
    for name, layer in _layers(model, plan):
        linear = _as_linear(layer)
        if _matches(name, plan.blocked):
            for parameter in linear.parameters():
                parameter.data = by_rank(parameter.data, ranks)
        style = RowwiseParallel() if _matches(name, plan.rows) else ColwiseParallel()
        model.set_submodule(name, parallelize_module(linear, mesh, style, src_data_rank=None))
    for width in plan.widths:
        for owner, attribute in _owners(model, width):
            setattr(owner, attribute, getattr(owner, attribute) // ranks)


def checked_plan(model: nn.Module, ranks: int, plan: Plan | None = None) -> Plan:
    """The given plan or the family's, once it is known to fit this model on this many ranks."""
    config, title = getattr(model, "config", None), type(model).__name__
    family = getattr(config, "model_type", None)
    if family in UNSUPPORTED:
        raise CannotShard(
            f"{title} is of the {family} family, which cannot be sharded by its linear layers: "
            f"{UNSUPPORTED[family]}. Run it whole on each rank, or use FSDP2"
        )
    if plan is None and family not in PLANS:
        found = f"is of the {family} family" if family else "has no config.model_type"
        raise CannotShard(
            f"{title} {found}, and there are plans only for {', '.join(PLANS)}: "
            "pass plan=Plan(columns=..., rows=...) with the names of its linear layers"
        )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise CannotShard(f"{title} is already sharded: load it again, and shard it once")
    plan = plan or PLANS[str(family)]
    _check_patterns(model, plan)
    _check_sizes(dict(_sizes(model, config, plan)), ranks)
    return plan


def _check_patterns(model: nn.Module, plan: Plan) -> None:
    linear = [name for name, module in model.named_modules() if _is_linear(module)]
    choices = ", ".join(dict.fromkeys(f"*.{name.rpartition('.')[2]}" for name in linear))
    remedy = f"choose among its linear layers, which are {choices or 'none'}"
    title = type(model).__name__
    if not (plan.rows and (plan.columns or plan.blocked)):
        raise CannotShard(f"the plan for {title} needs both columns and rows: {remedy}")
    for pattern in (*plan.columns, *plan.rows, *plan.blocked):
        if not any(fnmatchcase(name, pattern) for name in linear):
            raise CannotShard(f"{pattern!r} matches no linear layer of {title}: {remedy}")
    for name in linear:
        if sum(_matches(name, role) for role in (plan.columns, plan.rows, plan.blocked)) > 1:
            raise CannotShard(f"the plan splits {name} in two ways: make its patterns narrower")
    for width in plan.widths:
        if not _owners(model, width):
            raise CannotShard(f"{width!r} matches no attribute of {title}: correct it or remove it")


def _sizes(model: nn.Module, config: object, plan: Plan) -> Iterator[tuple[str, int]]:
    """Everything that the ranks must share equally."""
    for attribute, what in _HEAD_COUNTS.items():
        if count := getattr(config, attribute, None):
            yield what, count
    for name, layer in _layers(model, plan):
        outputs, inputs = layer.weight.shape[:: 1 if isinstance(layer, nn.Linear) else -1]
        if _matches(name, plan.rows):
            yield f"inputs of {name}", inputs
        else:
            yield f"outputs of {name}", outputs // 3 if _matches(name, plan.blocked) else outputs


def _check_sizes(sizes: dict[str, int], ranks: int) -> None:
    most = math.gcd(*sizes.values())
    fitting = " or ".join(str(count) for count in range(1, most + 1) if most % count == 0)
    for what, size in sizes.items():
        if size % ranks:
            raise DoesNotDivide(
                f"{ranks} ranks cannot share {size} {what}: use a tensor-parallel size of {fitting}"
            )


def _layers(model: nn.Module, plan: Plan) -> list[tuple[str, Any]]:
    patterns = (*plan.columns, *plan.rows, *plan.blocked)
    named = model.named_modules()
    return [
        (name, layer) for name, layer in named if _is_linear(layer) and _matches(name, patterns)
    ]


def _owners(model: nn.Module, width: str) -> list[tuple[nn.Module, str]]:
    pattern, _, attribute = width.rpartition(".")
    modules = [module for name, module in model.named_modules() if fnmatchcase(name, pattern)]
    return [(module, attribute) for module in modules if hasattr(module, attribute)]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_linear(module: nn.Module) -> bool:
    # transformers' Conv1D is a Linear with its weight transposed.
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _as_linear(layer: Any) -> nn.Linear:
    if isinstance(layer, nn.Linear):
        return layer
    inputs, outputs = layer.weight.shape
    linear = nn.Linear(inputs, outputs, device="meta")
    linear.weight = nn.Parameter(layer.weight.T.contiguous(), layer.weight.requires_grad)
    linear.bias = layer.bias
    return linear.train(layer.training)
