"""The sharded GPT in other dtypes and shapes, with parts frozen, and through optimizer steps."""

from contextlib import nullcontext
from fnmatch import fnmatch

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import loss_parallel

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard
from pytest_distparallel.suites.tensor_parallel.traffic import costs


# Every two of these features meet in some case, counting those of test_gpt.py.
@pytest.mark.parametrize(
    "case",
    [
        "float32-sequence-loss-grouped-checkpoint",
        "float32-tied-grouped-checkpoint",
        "float64-sequence-tied",
        "bfloat16",
        "bfloat16-loss-grouped",
        "bfloat16-sequence-checkpoint",
        "bfloat16-sequence-loss-tied-grouped-checkpoint",
    ],
)
def test_features_combine(world, mesh, case):
    dtype, *features = case.split("-")
    world.require(*{dtype} - {"float32"})
    config = GPTConfig.fitting(
        tp=world.size,
        dtype=getattr(torch, dtype),
        tied="tied" in features,
        queries_per_key=2 if "grouped" in features else 1,
        checkpoint="checkpoint" in features,
    )
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    shard(model, mesh, sequence_parallel="sequence" in features, loss_parallel="loss" in features)
    with loss_parallel() if "loss" in features else nullcontext():
        loss = loss_fn(model, batch)
        loss.backward()

    reference.assert_matches(model, loss)


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tensor", "sequence"])
def test_adam_follows_the_unsharded_loss_curve(world, mesh, sequence_parallel):
    config = GPTConfig.fitting(tp=world.size)
    model = make_model(config, world.device)
    batches = [make_batch(config, world.device, seed=step) for step in range(3)]
    reference = Reference(model, batches[0], loss_fn)

    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    shard(model, mesh, sequence_parallel=sequence_parallel)
    optimizer, losses = adam(model), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_fn(model, batch))
        losses[-1].backward()
        optimizer.step()

    reference.assert_weights_match(model, adam, batches=batches, losses=losses)


# A backward pass gathers once after each row-parallel layer that it crosses, and reduce-scatters
# once before each column-parallel one. It stops at the first parameter that trains.
@pytest.mark.parametrize(
    ("trained", "all_gather", "reduce_scatter"),
    [
        pytest.param(["*"], 5, 5, id="all"),
        pytest.param(["head.*"], 0, 0, id="head"),
        pytest.param(["norm.*", "head.*"], 0, 1, id="last-norm-and-head"),
        pytest.param(["embed.*"], 5, 5, id="embeddings"),
        pytest.param(["blocks.*", "norm.*", "head.*"], 4, 5, id="all-but-embeddings"),
        pytest.param(["blocks.1.mlp.*"], 1, 1, id="last-mlp"),
        pytest.param(["*.attention.*.bias"], 4, 4, id="attention-biases"),
    ],
)
def test_frozen_parameters_save_collectives(world, mesh, trained, all_gather, reduce_scatter):
    config = GPTConfig.fitting(tp=world.size)
    model, batch = make_model(config, world.device), make_batch(config, world.device)

    def freeze():
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(any(fnmatch(name, pattern) for pattern in trained))

    freeze()
    reference = Reference(model, batch, loss_fn)
    shard(model, mesh, sequence_parallel=True)
    freeze()  # Again, because some styles thaw parameters. test_styles.py reports that.
    loss = loss_fn(model, batch)
    with costs(all_gather=all_gather, reduce_scatter=reduce_scatter):
        loss.backward()

    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
    reference.assert_matches(model, loss)


def test_tied_weights_are_one_parameter_with_one_gradient(world, mesh):
    config = GPTConfig.fitting(tp=world.size, tied=True)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    shard(model, mesh)
    loss_fn(model, batch).backward()
    sgd(model).step()

    assert model.head.weight is model.embed.tokens.weight
    assert model.head.weight.placements == (Shard(0),)
    reference.assert_weights_match(model, sgd)
