"""Counting the collectives that a block of code issues.

Not with CommDebugMode, which debug/ tests: its module hooks break some models. Nor with
`world.record()`, which sees no calls to a process group written in Python, as a new backend's may
be, and gives one name to operators that `costs` tells apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from pytest_distparallel import World
from pytest_distparallel.suites.debug.internals import TorchDispatchMode, is_collective

_SHORT_NAMES = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "shard_dim_alltoall": "all_to_all",
}


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[object] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and what it turns into comes back here.
        if is_collective(func):
            self.counts[func.overloadpacket] += 1
        return func(*args, **(kwargs or {}))


def by_name(counts: Mapping[object, int]) -> dict[str, int]:
    """Counts of operators under plain names, such as "all_gather"."""
    names = {op: str(op).rpartition(".")[2] for op in counts}
    return {_SHORT_NAMES.get(name, name): counts[op] for op, name in names.items()}


def shard_move(world: World) -> str:
    """The collective with which DTensor moves from one sharded dimension to another."""
    if world.device.type == "cpu":
        return "all_gather"
    world.require("shard_all_to_all")
    return "all_to_all"


@contextmanager
def costs(**expected: int) -> Iterator[None]:
    """The block issues exactly these collectives, and none if none is named.

    A lone rank is not held to that, since torch may or may not leave its collectives out.
    """
    __tracebackhide__ = True
    with _Counting() as mode:
        yield
    issued = by_name(mode.counts)
    expected = {name: count for name, count in expected.items() if count}
    if dist.get_world_size() > 1 and issued != expected:
        raise AssertionError(f"expected the collectives {expected}, but counted {issued}")
