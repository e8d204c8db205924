"""Other ways to compute operators that have no float64 form on CPU."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_models import (
    GROUPED_PRODUCT,
    UNSCALE,
    UPDATE_SCALE,
    decomposition_of,
)

_OPERATORS = Patch(
    Where.PARITY,
    "The operators of flex attention and `torch.cond`",
    "They must run in float64 on CPU, with no compiler",
)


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
                undoing.enter_context(_OPERATORS.set_item(module, name, replacement))
        yield


def substitute_for(operator: Any) -> Callable[..., Any] | None:
    return SUBSTITUTES.get(str(operator)) or decomposition_of(operator)


def grouped_product(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.grouped_mm`. An operand of two dimensions is cut into groups that end at `offs`."""
    if bias is not None:
        raise NotImplementedError("a grouped product with a bias")
    if offs is None:
        return left @ right
    groups = list(enumerate(slice(*ends) for ends in pairwise([0, *offs.tolist()])))
    if left.ndim == right.ndim:
        return torch.stack([left[:, cut] @ right[cut] for _, cut in groups])
    product = left.new_zeros(left.shape[-2], right.shape[-1])
    for group, cut in groups:
        if left.ndim == 2:
            product[cut] = left[cut] @ right[group]
        else:
            product[:, cut] = left[group] @ right[:, cut]
    return product


def unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Half of `GradScaler`, whose own state must be float32."""
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale)


def update_scale(
    scale: Tensor, clean_steps: Tensor, found_inf: Tensor, growth: float, backoff: float, wait: int
) -> Tensor:
    if found_inf:
        clean_steps.zero_()
        return scale.mul_(backoff)
    return scale if clean_steps.add_(1).remainder_(wait) else scale.mul_(growth)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    GROUPED_PRODUCT: grouped_product,
    UNSCALE: unscale,
    UPDATE_SCALE: update_scale,
}
