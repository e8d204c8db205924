"""Uneven loads, down to none, and the loss that evens them out over the whole batch."""

import pytest

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.expert_parallel.data_parallel import ddp, fsdp2
from pytest_distparallel.suites.expert_parallel.meshes import make_meshes
from pytest_distparallel.suites.expert_parallel.routing import ALWAYS, NEVER, loads, steer
from pytest_distparallel.suites.expert_parallel.sharding import shard, shard_experts
from pytest_distparallel.suites.expert_parallel.training import (
    backward,
    loss_fn,
    model_and_batch,
    own_rows,
)
from pytest_distparallel.suites.gpt.experts import mixtures


def assert_sharded_matches(model, batch, meshes, wrap=ddp, allow_weak=()):
    __tracebackhide__ = True
    reference = Reference(model, batch, loss_fn)
    shard(model, meshes)
    model = wrap(model, meshes)
    reference.assert_matches(model, backward(model, batch, meshes), allow_weak=allow_weak)


def test_one_expert_takes_every_token(world, dtype):
    model, batch = model_and_batch(world, stacked=True, dtype=dtype)
    steer(model, {1: ALWAYS})

    assert (loads(model, batch)[:, 1] == batch.tokens.numel()).all()
    assert_sharded_matches(model, batch, make_meshes(world))


def test_an_expert_gets_no_tokens(world, stacked, dtype):
    model, batch = model_and_batch(world, stacked=stacked, dtype=dtype)
    steer(model, {2: NEVER})

    assert not loads(model, batch)[:, 2].any()
    assert_sharded_matches(model, batch, make_meshes(world), allow_weak=["*.experts.2.*"])


@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_a_rank_receives_no_tokens(world, wrap, dtype):
    """It must still take part in every all-to-all, of the backward pass too."""
    if world.size == 1:
        pytest.skip("the only rank receives every token")
    model, batch = model_and_batch(world, stacked=True, dtype=dtype)
    steer(model, {0: NEVER, 1: NEVER})

    assert not loads(model, batch)[:, :2].any()
    assert_sharded_matches(model, batch, make_meshes(world), wrap)


def test_every_rank_counts_the_whole_batch(world):
    model, batch = model_and_batch(world)
    expected, meshes = loads(model, batch), make_meshes(world)

    shard(model, meshes)

    assert loads(model, own_rows(batch, meshes)).tolist() == expected.tolist()


def test_balancing_each_rank_by_itself_is_noticed(world):
    """The negative control: the logits are right, and only the balancing loss differs."""
    if world.size == 1:
        pytest.skip("the only rank has the whole batch")
    model, batch = model_and_batch(world, stacked=True)
    reference, meshes = Reference(model, batch, loss_fn), make_meshes(world)

    for mixture in mixtures(model):
        shard_experts(mixture, meshes.ep)
    model = ddp(model, meshes)
    loss = backward(model, batch, meshes)

    with pytest.raises(WrongResult, match=r"first wrong gradient is blocks\.1\.mlp\.router"):
        reference.assert_matches(model, loss)
