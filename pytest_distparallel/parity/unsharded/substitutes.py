"""Other ways to compute operators that have no float64 form on CPU."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pytest_distparallel.internals.of_torch_models import GROUPED_PRODUCT, decomposition_of


def substitute_for(operator: Any) -> Callable[..., Any] | None:
    return grouped_product if str(operator) == GROUPED_PRODUCT else decomposition_of(operator)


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
