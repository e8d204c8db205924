"""The groups of a subworld.

torch names a group by how many there are, and may split the default group to make it, so every rank
must take part in making each one. Those outside a subworld never hear of its meshes, and so all the
groups that any mesh could need are made with the subworld.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# The rows along one dimension of a mesh: how many ranks each has, and how far apart they are.
Rows = tuple[int, int]


def every_kind_of_rows(size: int) -> list[Rows]:
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    longer = [(n, step) for n in divisors[1:] for step in divisors if size % (n * step) == 0]
    return [*reversed(longer), (1, 1)]


def partition(rows: Rows, size: int) -> list[list[int]]:
    length, step = rows
    starts = [rank for rank in range(size) if rank // step % length == 0]
    return [list(range(start, start + length * step, step)) for start in starts]


def make_groups(size: int, whole: int) -> dict[Rows, dist.ProcessGroup]:
    """Collective over the whole world. This rank's group of each kind."""
    # The others get a group too: ranks that hold different numbers of them cannot be used again.
    rest = [list(range(size, whole))]
    return {
        rows: dist.new_subgroups_by_enumeration(
            partition(rows, size) + rest, group_desc="subworld"
        )[0]
        for rows in every_kind_of_rows(size)
    }


def mesh_of(
    groups: Mapping[Rows, dist.ProcessGroup],
    device_type: str,
    shape: Sequence[int],
    names: tuple[str, ...],
) -> DeviceMesh:
    steps = [math.prod(shape[dim + 1 :]) if length > 1 else 1 for dim, length in enumerate(shape)]
    chosen = [groups[rows] for rows in zip(shape, steps, strict=True)]
    ranks = torch.arange(math.prod(shape), dtype=torch.int, device="cpu").view(*shape)
    return DeviceMesh.from_group(chosen, device_type, mesh=ranks, mesh_dim_names=names)
