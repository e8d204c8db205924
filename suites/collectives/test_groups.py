"""Subgroups, where a rank's place in the group is not its place in the world, and barriers."""

import socket
import time

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel import WrongResult
from pytest_distparallel.suites.collectives.forms import COLLECTIVES
from pytest_distparallel.suites.collectives.sweep import check_equal, optional, sweep
from pytest_distparallel.suites.collectives.trial import Case

PARTITIONS = {
    "halves": lambda ranks: [ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :]],
    "interleaved": lambda ranks: [ranks[0::2], ranks[1::2]],
    "first_alone": lambda ranks: [ranks[:1], ranks[1:]],
}


def my_subgroup(world, partition):
    parts = [part for part in PARTITIONS[partition](list(range(world.size))) if part]
    return dist.new_subgroups_by_enumeration(parts)[0]


def check_holds_everyone(world, folder, group, barrier):
    """Each rank leaves a file as it arrives, one of them late. All must exist afterwards."""
    members = dist.get_process_group_ranks(group)
    hosts = [None] * len(members)
    dist.all_gather_object(hosts, socket.gethostname(), group)
    if world.rank == members[-1]:
        time.sleep(0.1)
    (folder / str(world.rank)).touch()
    barrier()
    here = [rank for rank, host in zip(members, hosts, strict=True) if host == socket.gethostname()]
    late = [rank for rank in here if not (folder / str(rank)).exists()]
    if late:
        raise WrongResult(f"the barrier let rank {world.rank} through before ranks {late} arrived")


@pytest.mark.parametrize("partition", PARTITIONS)
def test_collectives_in_subgroups(world, partition):
    cases = [Case(form, async_op=n % 2 == 1) for n, form in enumerate(COLLECTIVES)]
    sweep(world, cases, required=True, group=my_subgroup(world, partition))


def test_overlapping_groups_keep_their_messages_apart(world):
    groups = [my_subgroup(world, "halves"), my_subgroup(world, "interleaved"), dist.group.WORLD]
    sums = [torch.tensor([world.rank + 1.0, n], device=world.device) for n in range(len(groups))]
    for tensor, group in zip(sums, groups, strict=True):
        dist.all_reduce(tensor, group=group)
    members = [dist.get_process_group_ranks(group) for group in groups]
    expected = [[sum(ranks) + len(ranks), n * len(ranks)] for n, ranks in enumerate(members)]
    check_equal([tensor.tolist() for tensor in sums], expected)


def test_barrier(world, dist_tmp_path):
    check_holds_everyone(world, dist_tmp_path, dist.group.WORLD, dist.barrier)


def test_async_barrier(world, dist_tmp_path):
    def barrier():
        dist.barrier(async_op=True).wait()

    check_holds_everyone(world, dist_tmp_path, dist.group.WORLD, barrier)


def test_barrier_in_subgroups(world, dist_tmp_path):
    group = my_subgroup(world, "halves")
    check_holds_everyone(world, dist_tmp_path, group, lambda: dist.barrier(group))


def test_monitored_barrier(world, dist_tmp_path):
    with optional(world):
        check_holds_everyone(world, dist_tmp_path, dist.group.WORLD, dist.monitored_barrier)
