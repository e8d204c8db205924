"""Counting the collectives that a block of code issues.

Not with CommDebugMode, which debug/ tests: its module hooks break some models.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch.distributed as dist

from pytest_distparallel import World
from pytest_distparallel.tools.record import recording

_SHORT_NAMES = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "shard_dim_alltoall": "all_to_all",
}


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
    with recording() as calls:
        yield
    wanted = Counter(expected)
    if dist.get_world_size() > 1 and Counter(call.op for call in calls) != wanted:
        raise AssertionError(
            f"expected the collectives {dict(wanted)}, but got:\n{calls or 'none'}"
        )
