"""Operators that newer releases have, and two that stand for those of a release yet to come."""

import pytest
import torch
import torch.distributed as dist

CLASSES = "__torch__.torch.classes.c10d"
library = torch.library.Library("c10d", "FRAGMENT")
library.define(
    f"novel_sum_(Tensor output, Tensor input, {CLASSES}.ProcessGroup team, bool async_op=True, "
    f"*, int scale=1) -> {CLASSES}.Work"
)
library.define(
    f"novel_send(Tensor data, {CLASSES}.ProcessGroup process_group, int peer) -> {CLASSES}.Work"
)


def backend_of(boxed, tensor):
    """Its calls pass no other operator."""
    return dist.ProcessGroup.unbox(boxed)._get_backend(tensor.device)


def novel_sum(output, input, team, async_op=True, *, scale=1):
    output.copy_(input * scale)
    return backend_of(team, output).allreduce([output]).boxed()


def novel_send(data, group, peer):
    return backend_of(group, data).send([data], peer, 0).boxed()


library.impl("novel_sum_", novel_sum, "CompositeExplicitAutograd")
library.impl("novel_send", novel_send, "CompositeExplicitAutograd")
needs_gather_single = pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="torch 2.14")


def add_up(world):
    out, x = torch.zeros(2, device=world.device), torch.ones(2, device=world.device)
    dist.Work.unbox(torch.ops.c10d.novel_sum_(out, x, world.group.boxed(), scale=3)).wait()
    return out.tolist()


def test_novel_collective(world):
    with world.record() as calls:
        assert add_up(world) == [6, 6]
    assert str(calls) == "novel_sum float32[2] among 2 ranks, 8 bytes"


def test_novel_collective_on_one_rank(world):
    if world.rank == 0:
        add_up(world)


def test_novel_transfer(world):
    x = torch.full([2], 7.0 - world.rank, device=world.device)
    if world.rank == 0:
        dist.Work.unbox(torch.ops.c10d.novel_send(x, world.group.boxed(), 1)).wait()
    else:
        dist.recv(x, 0)
    assert x.tolist() == [7, 7]


def gather(world, size=2, **options):
    out = torch.zeros(size * world.size, device=world.device) if world.rank == 0 else None
    return out, dist.gather_single(torch.ones(size, device=world.device), out, dst=0, **options)


@needs_gather_single
def test_gather_single(world):
    with world.record() as calls:
        out, _ = gather(world)
    assert str(calls) == "gather float32[2] among 2 ranks, 8 bytes"
    assert world.rank or out.tolist() == [1] * 4


@needs_gather_single
def test_gather_single_on_the_root_alone(world):
    if world.rank == 0:
        gather(world)[0].tolist()


@needs_gather_single
def test_gather_single_read_early(world):
    out, work = gather(world, async_op=True)
    if world.rank == 0:
        out.sum()
    work.wait()


def sum_twice(world):
    operators = torch.ops._c10d_functional
    x, name = torch.ones(2, device=world.device), world.group.group_name
    started = [operators.all_reduce(x, "sum", name) for _ in range(2)]
    return [each.tolist() for each in operators.wait_tensors(started)]


needs_wait_tensors = pytest.mark.skipif(torch.__version__ < "2.15", reason="torch 2.15")


@needs_wait_tensors
def test_wait_tensors(world):
    assert sum_twice(world) == [[2, 2]] * 2


@needs_wait_tensors
def test_wait_tensors_on_one_rank(world):
    if world.rank == 0:
        sum_twice(world)


def test_late_definition(world):
    library.define(
        f"late_sum_(Tensor output, Tensor input, {CLASSES}.ProcessGroup team, bool async_op=True)"
        f" -> {CLASSES}.Work"
    )
    library.impl("late_sum_", novel_sum, "CompositeExplicitAutograd")
    out, x = torch.zeros(2, device=world.device), torch.ones(2, device=world.device)
    dist.Work.unbox(torch.ops.c10d.late_sum_(out, x, world.group.boxed())).wait()
    assert out.tolist() == [2, 2]


@pytest.mark.skipif(not hasattr(torch.ops._c10d_functional, "batch_p2p_ops"), reason="too old")
def test_functional_batch(world):
    operators, peers = torch.ops._c10d_functional, [1 - world.rank] * 2
    buffers = [torch.ones(2, device=world.device), torch.zeros(2, device=world.device)]
    name = world.group.group_name
    for tensor in operators.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], buffers, name):
        operators.wait_tensor(tensor)
    assert buffers[1].tolist() == [1, 1]


def test_nested_batches(world):
    group, peer = dist.new_group(), 1 - world.rank
    a, b, c, d = (torch.ones(2, device=world.device) for _ in range(4))
    with dist._coalescing_manager(device=world.device, async_ops=True) as outer:
        dist.isend(a, peer)
        dist.irecv(b, peer)
        with dist._coalescing_manager(group, device=world.device, async_ops=True) as inner:
            dist.isend(c, peer, group)
            dist.irecv(d, peer, group)
    inner.wait()
    b.sum()
    outer.wait()
