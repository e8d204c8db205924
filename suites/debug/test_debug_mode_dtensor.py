"""DebugMode shows what a DTensor operator turns into: moves, collectives and local operators."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.debug.traces import named
from pytest_distparallel.suites.tensor_parallel.traffic import shard_move

pytestmark = pytest.mark.usefixtures("several_ranks")


def make_operands(world):
    """Whole numbers, so that sums are exact. Gathering the second operand is the cheapest plan."""
    shapes = (16 * world.size, world.size), (world.size, 3)
    wholes = [torch.randint(1, 9, shape).float().to(world.device) for shape in shapes]
    return wholes, [distribute_tensor(whole, world.mesh(tp=-1), [Shard(0)]) for whole in wholes]


def test_a_product_nests_a_move_an_all_gather_and_a_local_product(world, debug_mode):
    wholes, operands = make_operands(world)

    with debug_mode(record_torchfunction=True) as mode:
        product = torch.mm(*operands)
        inside = mode.debug_string()

    assert mode.debug_string() == inside
    distributed, local = named(inside, "aten::mm")
    (gather,) = named(inside, "all_gather")
    assert distributed.callers == ("torch.mm",)
    assert f"f32[{16 * world.size}, {world.size}]| S(0)" in distributed.line
    assert gather.callers[:3] == ("torch.mm", "aten::mm", "redistribute_input")
    assert local.callers == ("torch.mm", "aten::mm")
    assert f"t: f32[16, {world.size}], t: f32[{world.size}, 3]" in local.line
    assert torch.equal(product.full_tensor(), torch.mm(*wholes))


def test_outputs_and_hashes_are_of_finished_collectives(world, debug_mode):
    world.require("float64")  # The hash is a sum in float64.
    (tall, small), operands = make_operands(world)
    expected = (tall @ small).chunk(world.size)[world.rank]

    with debug_mode() as mode, debug_mode.record_outputs(), debug_mode.log_tensor_hashes():
        torch.mm(*operands)

    (wait,) = [call for call in mode.logs if "::wait_tensor" in str(call)]
    assert wait.log["hash"] == small.sum().item()
    assert mode.logs[-1].log["hash"] == expected.sum().item()
    assert torch.equal(mode.logs[-1].record["output"], expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
def test_backward_operators_are_recorded_with_stack_traces(world, debug_mode):
    mesh, whole = world.mesh(tp=-1), torch.randn(world.size, world.size).to(world.device)
    rows = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_()
    move = shard_move(world).replace("all_to_all", "alltoall")

    with debug_mode(record_stack_trace=True) as mode:
        columns = rows.redistribute(mesh, [Shard(1)])
        columns.sin().sum().backward()

    assert len(named(mode.debug_string(show_stack_trace=False), move)) == 2
    derivatives = [call for call in mode.logs if str(call).startswith("aten::cos")]
    assert ["columns.sin()" in call.fwd_stack_trace for call in derivatives] == [True, True]
    torch.testing.assert_close(rows.grad.full_tensor(), whole.cos())


def test_each_hop_of_a_move_on_two_mesh_dimensions_appears(world, debug_mode):
    mesh = world.mesh(dp=2 - world.size % 2, tp=-1)
    whole = torch.randn(world.size, 5).to(world.device)
    rows = distribute_tensor(whole, mesh, [Shard(0), Shard(0)])

    with debug_mode() as mode:
        gathered = rows.redistribute(mesh, [Replicate(), Replicate()])

    (move,) = named(mode.debug_string(), "redistribute_input")
    assert move.line.endswith("->RR)")
    # The inner dimension goes first. A dimension of one rank may or may not be gathered.
    hops = [
        hop.line for hop in named(mode.debug_string(), "all_gather") if "], 1, " not in hop.line
    ]
    expected = [(1, mesh["tp"].size()), (mesh["tp"].size(), mesh["dp"].size())]
    expected = [f"(t: f32[{held}, 5], {ranks}, " for held, ranks in expected if ranks > 1]
    assert all(text in hop for text, hop in zip(expected, hops, strict=True))
    assert torch.equal(gathered.to_local(), whole)


def test_einsum_shows_its_decomposition_and_its_collective(world, debug_mode):
    mesh = world.mesh(tp=-1)
    terms = [torch.randn(world.size, *shape).to(world.device) for shape in [(2, 3, 5), (5, 7)]]

    def contract(x, weight):
        return torch.einsum("bld,dh->blh", x, weight)

    reference = Reference(nn.Identity(), terms, lambda _, both: contract(*(x.sum(0) for x in both)))
    # A product of two sums is not the sum of the products, so one operand must be reduced.
    partials = [DTensor.from_local(x[world.rank], mesh, [Partial()]) for x in terms]

    with debug_mode(record_torchfunction=True) as mode:
        result = contract(*partials)

    trace = mode.debug_string()
    distributed, local = named(trace, "aten::bmm")
    assert (distributed.callers, local.callers[1:]) == (
        ("torch.functional.einsum",),
        ("aten::bmm",),
    )
    reductions = named(trace, "::all_reduce") + named(trace, "::reduce_scatter")
    assert {call.callers[1:3] for call in reductions} == {("aten::bmm", "redistribute_input")}
    reference.assert_outputs_match([], result)


def test_printed_graphs_show_placements(world, debug_mode):
    _, (tall, small) = make_operands(world)
    small = small.redistribute(placements=[Replicate()])

    graph = make_fx(lambda a, b: torch.mm(a, b), tracing_mode="fake")(tall, small)

    assert f"DTensor(f32[{16 * world.size}, 3], S(0))" in graph.print_readable(print_output=False)
