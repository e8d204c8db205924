"""CommDebugMode counts each collective once, under its own operator."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.collectives.sweep import optional
from pytest_distparallel.suites.debug.internals import functional_collectives as functional
from pytest_distparallel.suites.tensor_parallel.traffic import by_name, shard_move

# The names that every supported torch has are deprecated in the latest.
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def contribution(world, rank):
    return torch.arange(world.size, device=world.device) + 100.0 * rank


def test_functional_collectives(world):
    group, x = dist.group.WORLD, contribution(world, world.rank)
    everyone = torch.stack([contribution(world, rank) for rank in range(world.size)])

    with CommDebugMode() as mode:
        gathered = functional.all_gather_tensor(x, 0, group).clone()
        scattered = functional.reduce_scatter_tensor(x, "sum", 0, group).clone()
        reduced = functional.all_reduce(x, "sum", group).clone()

    assert by_name(mode.get_comm_counts()) == {
        "all_gather": 1,
        "reduce_scatter": 1,
        "all_reduce": 1,
    }
    assert mode.get_total_counts() == 3
    assert gathered.tolist() == everyone.flatten().tolist()
    assert scattered.item() == everyone.sum(0)[world.rank].item()
    assert reduced.tolist() == everyone.sum(0).tolist()


def test_a_coalesced_all_reduce_counts_once_under_its_own_name(world):
    x = contribution(world, world.rank)
    total = sum(contribution(world, rank) for rank in range(world.size))

    with CommDebugMode() as mode:
        results = functional.all_reduce_coalesced([x, 2 * x], "sum", dist.group.WORLD)

    assert by_name(mode.get_comm_counts()) == {"all_reduce_coalesced": 1}
    assert [result.tolist() for result in results] == [total.tolist(), (2 * total).tolist()]


class Operands:
    """What the calls below need: `x` has one element a rank, and `many` one `x` a rank."""

    def __init__(self, world):
        self.x = contribution(world, world.rank)
        self.many = [self.x.clone() for _ in range(world.size)]
        self.more = [self.x.clone() for _ in range(world.size)]
        self.at_root = self.many if world.rank == 0 else None
        self.joined = torch.cat(self.many)
        self.group = dist.group.WORLD


EAGER_CALLS = {
    "allreduce_": lambda o: dist.all_reduce(o.x),
    "allreduce_coalesced_": lambda o: dist.all_reduce_coalesced(o.many),
    "reduce_": lambda o: dist.reduce(o.x, 0),
    "broadcast_": lambda o: dist.broadcast(o.x, 0),
    "allgather_": lambda o: dist.all_gather(o.many, o.x),
    "_allgather_base_": lambda o: dist.all_gather_into_tensor(o.joined, o.x),
    "allgather_coalesced_": lambda o: dist.all_gather_coalesced([[x] for x in o.many], [o.x]),
    "allgather_into_tensor_coalesced_": lambda o: o.group.allgather_into_tensor_coalesced(
        [o.joined], [o.x]
    ).wait(),
    "gather_": lambda o: dist.gather(o.x, o.at_root, 0),
    "scatter_": lambda o: dist.scatter(o.x, o.at_root, 0),
    "reduce_scatter_": lambda o: dist.reduce_scatter(o.x, o.many),
    "_reduce_scatter_base_": lambda o: dist.reduce_scatter_tensor(o.x, o.joined),
    "reduce_scatter_tensor_coalesced_": lambda o: o.group.reduce_scatter_tensor_coalesced(
        [o.x], [o.joined]
    ).wait(),
    "alltoall_": lambda o: dist.all_to_all(o.more, o.many),
    "alltoall_base_": lambda o: dist.all_to_all_single(torch.empty_like(o.x), o.x),
}


@pytest.mark.parametrize("operator", EAGER_CALLS)
def test_eager_collective(world, operator):
    operands = Operands(world)

    with optional(world), CommDebugMode() as mode:
        EAGER_CALLS[operator](operands)

    assert mode.get_comm_counts() == {getattr(torch.ops.c10d, operator): 1}


def test_entering_again_resets_the_counts(world):
    mode, x = CommDebugMode(), contribution(world, world.rank)

    with mode:
        dist.all_reduce(x)
        dist.all_reduce(x)
    assert mode.get_comm_counts() == {torch.ops.c10d.allreduce_: 2}
    with mode:
        dist.broadcast(x, 0)
    assert mode.get_comm_counts() == {torch.ops.c10d.broadcast_: 1}


def test_a_product_of_row_shards_gathers_the_smaller_operand(world, several_ranks):
    wholes = torch.randn(16 * world.size, world.size), torch.randn(world.size, 3)
    wholes = [whole.to(world.device) for whole in wholes]
    reference = Reference(nn.Identity(), wholes, lambda _, operands: torch.mm(*operands))
    tall, small = (distribute_tensor(x, world.mesh(tp=-1), [Shard(0)]) for x in wholes)

    with CommDebugMode() as mode:
        product = torch.mm(tall, small)

    assert by_name(mode.get_comm_counts()) == {"all_gather": 1}
    reference.assert_outputs_match([], product)


def test_a_move_between_shards_costs_what_the_device_offers(world, several_ranks):
    mesh = world.mesh(tp=-1)
    whole = torch.randn(2 * world.size, 3 * world.size).to(world.device)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    move = shard_move(world)

    with CommDebugMode() as mode:
        columns = rows.redistribute(mesh, [Shard(1)])

    assert by_name(mode.get_comm_counts()) == {move: 1}
    assert torch.equal(columns.to_local(), whole.chunk(world.size, 1)[world.rank])
