"""Each parallel style gives the unsharded numbers, with the collectives that it should cost."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.tensor_parallel.modules import (
    Twin,
    bumpy_loss,
    filled,
    make_input,
    make_linear,
    placements,
    share,
    width,
)
from pytest_distparallel.suites.tensor_parallel.traffic import costs, shard_move

ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER = {"all_gather": 1}, {"all_reduce": 1}, {"reduce_scatter": 1}


@pytest.mark.parametrize(
    ("takes", "gives", "forward", "backward"),
    [
        pytest.param(Replicate(), Shard(2), {}, ALL_REDUCE, id="default"),
        pytest.param(Shard(0), Shard(2), ALL_GATHER, REDUCE_SCATTER, id="sharded-input"),
        pytest.param(Replicate(), Replicate(), ALL_GATHER, ALL_REDUCE, id="gathered-output"),
    ],
)
def test_colwise_linear(world, mesh, takes, gives, forward, backward):
    linear = make_linear(world)
    twin = Twin(linear, make_input(world), world)

    parallelize_module(linear, mesh, ColwiseParallel(input_layouts=takes, output_layouts=gives))

    assert placements(linear) == {"weight": Shard(0), "bias": Shard(0)}
    twin.assert_same_step(takes=takes, gives=gives, forward=forward, backward=backward)


ROWWISE_OUTPUTS = pytest.mark.parametrize(
    ("gives", "forward", "backward"),
    [
        pytest.param(Replicate(), ALL_REDUCE, {}, id="default"),
        pytest.param(Shard(1), REDUCE_SCATTER, ALL_GATHER, id="sharded-output"),
    ],
)


@ROWWISE_OUTPUTS
def test_rowwise_linear(world, mesh, gives, forward, backward):
    linear = make_linear(world)
    twin = Twin(linear, make_input(world), world)

    parallelize_module(linear, mesh, RowwiseParallel(output_layouts=gives))

    assert placements(linear) == {"weight": Shard(1), "bias": Replicate()}
    twin.assert_same_step(takes=Shard(2), gives=gives, forward=forward, backward=backward)


def make_embedding_and_tokens(world):
    """An odd vocabulary. Every word occurs, so every edge of a shard is looked up."""
    words = 6 * world.size - 1
    tokens = torch.randperm(12 * world.size).remainder(words).view(4, -1)
    return filled(nn.Embedding(words, width(world)), world), tokens.to(world.device)


def test_colwise_embedding_splits_the_features(world, mesh):
    embedding, tokens = make_embedding_and_tokens(world)
    twin = Twin(embedding, tokens, world)

    parallelize_module(embedding, mesh, ColwiseParallel())

    assert placements(embedding) == {"weight": Shard(1)}
    twin.assert_same_step(gives=Shard(2), forward={}, backward={})


@ROWWISE_OUTPUTS
def test_rowwise_embedding_splits_the_vocabulary(world, mesh, gives, forward, backward):
    embedding, tokens = make_embedding_and_tokens(world)
    twin = Twin(embedding, tokens, world)

    style = RowwiseParallel(input_layouts=Replicate(), output_layouts=gives)
    parallelize_module(embedding, mesh, style)

    assert placements(embedding) == {"weight": Shard(0)}
    twin.assert_same_step(gives=gives, forward=forward, backward=backward)


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_a_frozen_weight_stays_frozen(world, mesh, style):
    linear = make_linear(world)
    linear.weight.requires_grad_(False)
    twin = Twin(linear, make_input(world), world)

    parallelize_module(linear, mesh, style(input_layouts=Replicate(), output_layouts=Replicate()))

    assert (linear.weight.requires_grad, linear.bias.requires_grad) == (False, True)
    twin.assert_same_step()


@pytest.mark.world(1)
def test_a_frozen_norm_stays_frozen(world, mesh):
    norm = filled(nn.LayerNorm(width(world)), world)
    norm.weight.requires_grad_(False)

    parallelize_module(norm, mesh, SequenceParallel())

    assert (norm.weight.requires_grad, norm.bias.requires_grad) == (False, True)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_sequence_parallel_norm_is_free_and_leaves_partial_gradients(world, mesh, kind):
    norm, whole = filled(kind(width(world)), world), make_input(world).requires_grad_()
    outputs = Reference(norm, whole, lambda model, x: model(x))
    gradients = Reference(norm, whole, lambda model, x: bumpy_loss(model(x)))
    x = share(whole, Shard(1), world).detach().clone().requires_grad_()

    parallelize_module(norm, mesh, SequenceParallel())
    with costs():
        output = norm(x)
        bumpy_loss(output.to_local()).backward()

    if world.size > 1:
        assert output.placements == (Shard(1),)
        assert {parameter.grad.placements for parameter in norm.parameters()} == {(Partial(),)}
    outputs.assert_outputs_match(norm, output)
    gradients.assert_matches(norm, batch=x, shards={"batch": (mesh, [Shard(1)])})


def test_sequence_parallel_norm_without_parameters(world, mesh):
    norm, whole = nn.LayerNorm(width(world), elementwise_affine=False), make_input(world)
    reference = Reference(norm, whole, lambda model, x: model(x))

    parallelize_module(norm, mesh, SequenceParallel(use_local_output=True))
    with costs():
        output = norm(share(whole, Shard(1), world))

    reference.assert_outputs_match(norm, output, shards={"output": (mesh, [Shard(1)])})


def test_sequence_parallel_norm_reshards_an_input_that_is_split_by_rows(world, mesh):
    norm, whole = filled(nn.LayerNorm(width(world)), world), make_input(world).requires_grad_()
    reference = Reference(norm, whole, lambda model, x: bumpy_loss(model(x)))
    x = share(whole, Shard(0), world).detach().clone().requires_grad_()

    parallelize_module(norm, mesh, SequenceParallel())
    with costs(**{shard_move(world): 2}):
        output = norm(DTensor.from_local(x, mesh, [Shard(0)]))
        bumpy_loss(output.to_local()).backward()

    reference.assert_matches(norm, batch=x, shards={"batch": (mesh, [Shard(0)])})


@pytest.mark.filterwarnings("ignore:DTensor random operators may not have complete support")
def test_sequence_parallel_dropout_is_free_and_masks_the_gradient_alike(world, mesh):
    dropout = parallelize_module(nn.Dropout(0.5), mesh, SequenceParallel())
    x = share(make_input(world), Shard(1), world).clone().requires_grad_()
    dropout(x)  # The first random operator may synchronise the ranks' generators.

    with costs():
        output = dropout(x)
        output.to_local().sum().backward()

    kept = output.to_local() != 0
    assert output.shape == make_input(world).shape
    assert kept.any() and not kept.all()
    assert torch.equal(output.to_local(), 2 * x * kept)
    assert torch.equal(x.grad, 2.0 * kept)
