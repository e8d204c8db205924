"""Each way of being wrong gets its own words, and every rank gets the same ones."""

import pytest
import torch
import torch.distributed as dist
from parity_models import backward, make_mlp, make_rows, sgd, squares
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference

pytestmark = pytest.mark.world(4)


def sharded_step(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, world.mesh(tp=-1), plan, src_data_rank=None)
    return reference, model, backward(model, x)


def failure(check, *args, **kwargs):
    with pytest.raises(WrongResult) as caught:
        check(*args, **kwargs)
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, str(caught.value))
    assert len(set(messages)) == 1
    return messages[0]


@torch.no_grad()
def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def test_the_whole_message(world):
    reference, model, loss = sharded_step(world)
    model.up.weight.grad *= 2

    lines = failure(reference.assert_matches, model, loss).splitlines()

    assert lines[0] == "the first wrong gradient is up.weight on ranks 0-3 (exactly 2x)"
    assert lines[2].split() == ["tensor", "error", "allowed", "ranks", "pattern"]
    name, error, allowed, ranks, *pattern = lines[3].split()
    assert (name, error, ranks, pattern) == ("up.weight", "1.0e+00", "0-3", ["exactly", "2x"])
    assert 1e-7 < float(allowed) < 1e-5
    assert lines[5:] == [
        "1 of 4 gradients are wrong, listed in backward order.",
        "The loss matches.",
    ]


@pytest.mark.parametrize(
    ("name", "ranks", "spoil", "expected"),
    [
        ("up.weight", {2}, lambda g: g.add_(0.01), "on rank 2\n"),
        ("up.bias", {1, 3}, lambda g: g[:1].fill_(torch.nan), "on ranks 1, 3 (NaN in 2 of 12"),
        ("up.bias", {0}, lambda g: g.fill_(torch.inf), "on rank 0 (infinite in 3 of 12"),
        ("down.weight", range(4), lambda g: g.zero_(), "on ranks 0-3 (all zeros)"),
        ("down.weight", range(4), lambda g: g.div_(4), "on ranks 0-3 (exactly 1/4x)"),
        ("down.weight", range(4), lambda g: g.neg_(), "on ranks 0-3 (exactly -1x)"),
        ("down.weight", range(4), lambda g: g.mul_(1.37), "on ranks 0-3 (1.37x)"),
        ("up.weight", range(4), lambda g: g.copy_(g.flip(0)), "on ranks 0-3 (right values in the"),
        ("down.bias", {3}, lambda g: g.mul_(3), "on rank 3 (replicas differ, exactly 3x)"),
    ],
)
def test_patterns(world, name, ranks, spoil, expected):
    reference, model, loss = sharded_step(world)
    if world.rank in ranks:
        spoil(local(model.get_parameter(name).grad))

    assert f"gradient is {name} {expected}" in failure(reference.assert_matches, model, loss)


def test_a_gradient_missing_on_one_rank(world):
    reference, model, loss = sharded_step(world)
    if world.rank == 1:
        model.up.weight.grad = None
    message = failure(reference.assert_matches, model, loss)
    assert "up.weight on rank 1 (missing: the gradient is None)" in message


def test_the_first_in_backward_order_is_named(world):
    reference, model, loss = sharded_step(world)
    model.up.weight.grad *= 2
    model.down.weight.grad *= 2
    assert "gradient is down.weight" in failure(reference.assert_matches, model, loss)


def test_a_wrong_loss_alone(world):
    reference, model, loss = sharded_step(world)
    message = failure(reference.assert_matches, model, loss / 4 if world.rank == 3 else None)
    assert message.startswith("the loss is wrong on rank 3 (exactly 1/4x, ")
    assert "though every gradient matches" in message


def test_data_parallelism_without_its_average(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x.chunk(4)[world.rank])
    assert "an average is missing" in failure(reference.assert_matches, model, replicated=True)


@pytest.mark.parametrize(
    ("dim", "expected"),
    [
        (None, "wrong shape: (3, 5) instead of (12, 5); if it is a shard, declare it in shards="),
        (1, "wrong shape: (3, 20) instead of (12, 5), joined from shards of (3, 5)"),
        (2, "wrong shape: shards of shapes (3, 5) do not join along dimension 2"),
    ],
)
def test_wrong_shapes(world, dim, expected):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x)
    gradient = model.up.weight.grad.chunk(4)[world.rank]
    model.up.weight = nn.Parameter(model.up.weight.detach().chunk(4)[world.rank])
    model.up.weight.grad = gradient

    shards = {} if dim is None else {"up.weight": (world.mesh(tp=-1), [Shard(dim)])}

    assert expected in failure(reference.assert_matches, model, shards=shards)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mistyped_plan_is_no_pass(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    parallelize_module(model, world.mesh(tp=-1), {"upp": ColwiseParallel()})
    loss = backward(model, x)

    for check, result in (reference.assert_matches, loss), (reference.assert_outputs_match, loss):
        assert "never sharded: ranks 0-3 each hold all of it" in failure(check, model, result)
    reference.assert_matches(model, loss, replicated=True)


def test_a_parameter_that_no_rank_holds(world):
    reference, model, loss = sharded_step(world)
    del model.down
    assert "down.bias (no rank holds it)" in failure(reference.assert_matches, model, loss)


def test_renumbered_stages_point_to_names(world):
    reference, model, loss = sharded_step(world)
    message = failure(reference.assert_matches, nn.Sequential(model.up, model.down), loss)
    assert "0.weight on ranks 0-3 (not in the reference: map it with names=)" in message


def test_ranks_that_built_different_models_and_batches(world):
    model, x = make_mlp(), make_rows(seed=world.rank // 2)
    if world.rank == 1:
        nn.init.normal_(model.up.bias)
    reference = Reference(model, x, squares)
    backward(model, x)

    message = failure(reference.assert_matches, model, replicated=True)

    assert "another batch on ranks 2, 3" in message
    assert "weights themselves differ from the reference's: up.bias on rank 1" in message


@pytest.mark.parametrize(
    ("rate", "expected"), [(0.0, "never updated"), (1.0, "the update is exactly 2x")]
)
def test_wrong_updates(world, rate, expected):
    reference, model, _ = sharded_step(world)
    torch.optim.SGD(model.parameters(), lr=rate).step()
    message = failure(reference.assert_weights_match, model, sgd)
    assert message.startswith(f"down.bias is wrong on ranks 0-3 ({expected})")


def test_replicas_that_drift_in_opposite_directions(world):
    """Each stays within the bound of float64, but they are too far from one another."""
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x)
    sgd(model).step()
    right = model.up.weight.detach().clone()

    def outcome(drifts):
        with torch.no_grad():
            model.up.weight.copy_(right)[0, 0] += drifts[world.rank]
        try:
            reference.assert_weights_match(model, sgd, replicated=True)
        except WrongResult as error:
            return str(error)

    sizes = (1e-7 * 1.25**power for power in reversed(range(16)))
    drift = next(size for size in sizes if not outcome([size] * 4) and not outcome([-size] * 4))
    assert "up.weight is wrong on ranks 0-3 (replicas differ)" in outcome([drift, -drift] * 2)
