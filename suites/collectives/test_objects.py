"""Collectives on Python objects, whose pickles differ in length from rank to rank."""

import torch.distributed as dist

from pytest_distparallel.suites.collectives.sweep import check_equal, optional


def parcel(rank):
    return {"rank": rank, "text": "é" * (3 * rank + 1), "large": 2**70 + rank}


def test_broadcast_object_list(world):
    root = world.size - 1
    objects = [parcel(world.rank), world.rank]
    dist.broadcast_object_list(objects, root)
    check_equal(objects, [parcel(root), root])


def test_all_gather_object(world):
    objects = [None] * world.size
    dist.all_gather_object(objects, parcel(world.rank))
    check_equal(objects, [parcel(rank) for rank in range(world.size)])


def test_gather_object(world):
    root = world.size - 1
    objects = [None] * world.size if world.rank == root else None
    with optional(world):
        dist.gather_object(parcel(world.rank), objects, root)
    if world.rank == root:
        check_equal(objects, [parcel(rank) for rank in range(world.size)])


def test_scatter_object_list(world):
    root = world.size - 1
    parcels = [parcel(rank) for rank in range(world.size)] if world.rank == root else None
    received = [None]
    dist.scatter_object_list(received, parcels, root)
    check_equal(received, [parcel(world.rank)])
