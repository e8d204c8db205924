"""Counting the collectives that DTensor issues."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode

_SHORT_NAMES = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "shard_dim_alltoall": "all_to_all",
}


def by_name(counts: Mapping[object, int]) -> dict[str, int]:
    """CommDebugMode's counts under plain names, such as "all_gather"."""
    names = {op: str(op).rpartition(".")[2] for op in counts}
    return {_SHORT_NAMES.get(name, name): counts[op] for op, name in names.items()}


@contextmanager
def counting() -> Iterator[CommDebugMode]:
    """A CommDebugMode, without the warning that its hooks draw from modules fed with integers."""
    with warnings.catch_warnings(), CommDebugMode() as mode:
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        yield mode


@contextmanager
def costs(**expected: int) -> Iterator[None]:
    """The block issues exactly these collectives, and none if none is named.

    A lone rank is not held to that, since torch may or may not leave its collectives out.
    """
    __tracebackhide__ = True
    with counting() as mode:
        yield
    issued = by_name(mode.get_comm_counts())
    expected = {name: count for name, count in expected.items() if count}
    if dist.get_world_size() > 1 and issued != expected:
        raise AssertionError(f"expected the collectives {expected}, but counted {issued}")
