"""Misuse, even on one rank alone, ends in one clear error on every rank."""

import pytest
import torch
import torch.distributed as dist
from parity_models import backward, make_mlp, make_rows, sgd, squares
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from pytest_distparallel.parity import CannotCompare, Fused, Reference

# Some parameters are drawn at import.
torch.manual_seed(0)

pytestmark = pytest.mark.world(4)


@pytest.fixture
def step(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    loss = backward(model, x)
    yield reference, model, loss
    # The ranks are still in step, and the reference still works.
    reference.assert_matches(model, loss, replicated=True)


BAD_ARGUMENTS = {
    "model": (lambda mesh: {"model": "mlp"}, "must be this rank's module .* not str"),
    "losses": (lambda mesh: {"loss": [1.0, 2.0]}, "loss must be one number"),
    "loss_shape": (lambda mesh: {"loss": torch.ones(3)}, r"not shape \(3,\)"),
    "shards": (lambda mesh: {"shards": [Shard(0)]}, "shards= must be a dict"),
    "no_mesh": (lambda mesh: {"shards": {"up.*": [Shard(0)]}}, "give a mesh or process group"),
    "no_list": (lambda mesh: {"shards": {"up.*": (mesh, Shard(0))}}, "a list of placements"),
    "placements": (
        lambda mesh: {"shards": {"up.*": (mesh, [Shard(0), Replicate()])}},
        "2 placements for a mesh of 1",
    ),
    "names": (lambda mesh: {"names": "up"}, "names= must be a function or a dict"),
    "names_count": (lambda mesh: {"names": [{}, {}]}, "2 entries for 1 modules"),
    "names_raises": (lambda mesh: {"names": {}.__getitem__}, "raised KeyError: 'up.weight'"),
    "batch": (lambda mesh: {"batch": torch.ones(2)}, "no tensor that requires a gradient"),
    "meta": (lambda mesh: {"model": make_mlp().to("meta")}, "on the meta device"),
}


@pytest.mark.parametrize("case", BAD_ARGUMENTS)
def test_a_bad_argument_on_one_rank(world, step, case):
    reference, model, loss = step
    make, expected = BAD_ARGUMENTS[case]
    bad = make(world.mesh(tp=-1))
    arguments = {"model": model, "loss": loss, **(bad if world.rank == 2 else {})}
    with pytest.raises(CannotCompare, match=f"^rank 2: .*{expected}"):
        reference.assert_matches(**arguments, replicated=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"optimizer": sgd(make_mlp())}, "must be a function that builds one"),
        ({"optimizer": lambda _: sgd(make_mlp())}, "for the model it is given"),
        ({"steps": 0}, "steps=0 must be a positive integer"),
        ({"steps": 2, "batches": [None]}, "one whole batch for each step"),
        ({"max_norm": -1}, "max_norm=-1 must be positive"),
        ({"steps": 3, "losses": [1.0]}, "1 values of loss were passed for 3 steps"),
        ({"steps": 30, "optimizer": lambda m: torch.optim.SGD(m.parameters(), 1e9)}, "overflows"),
    ],
)
def test_bad_training_arguments(step, arguments, expected):
    reference, model, _ = step
    with pytest.raises(CannotCompare, match=expected):
        reference.assert_weights_match(model, **{"optimizer": sgd, **arguments}, replicated=True)


def test_ranks_that_make_different_checks(world, step):
    reference, model, _ = step
    with pytest.raises(CannotCompare, match=r"ranks 0-2 called assert_matches; rank 3 called a"):
        if world.rank == 3:
            reference.assert_grad_norm_matches(1.0)
        reference.assert_matches(model)


def test_shards_declared_on_some_ranks_only(world, step):
    reference, model, _ = step
    shards = {"up.bias": (world.mesh(tp=-1), [Shard(0)])}
    with pytest.raises(CannotCompare, match=r"shares up\.bias .* rank 3 lays it out differently"):
        reference.assert_matches(model, shards=None if world.rank == 3 else shards)


def test_a_pattern_that_matches_nothing(world, step):
    reference, model, _ = step
    with pytest.raises(CannotCompare, match=r"shards\['\*.upp'\] matches nothing on any rank"):
        reference.assert_matches(model, shards={"*.upp": (world.mesh(tp=-1), [Shard(0)])})


def test_a_function_that_fails_while_tensors_are_arriving(world, step):
    reference, model, _ = step
    shards = {"up.bias": (world.mesh(tp=-1), [Replicate()], lambda whole: whole[99])}
    with pytest.raises(CannotCompare, match=r"comparing up\.bias raised IndexError"):
        reference.assert_matches(model, shards=shards, replicated=True)


def test_nothing_to_compare(step):
    with pytest.raises(CannotCompare, match="no rank passed anything"):
        step[0].assert_grad_norm_matches(None)


def test_stages_without_a_way_to_run_them(world, step):
    reference, model, _ = step
    with pytest.raises(CannotCompare, match=r"^rank 1: forward must be a function"):
        reference.assert_modules_match([model] if world.rank == 1 else model)


def test_an_embedding_output_that_is_not_yet_reduced(world):
    mesh, model, tokens = world.mesh(tp=-1), nn.Embedding(13, 2), torch.tensor([0, 5, 12])
    reference = Reference(model, tokens, lambda model, tokens: model(tokens))
    weight = distribute_tensor(model.weight.detach(), mesh, [Shard(0)])
    output = nn.functional.embedding(distribute_tensor(tokens, mesh), weight)

    with pytest.raises(CannotCompare, match="has no value until it is reduced"):
        reference.assert_outputs_match([], output)
    reference.assert_outputs_match([], output.redistribute(placements=[Replicate()]))


def communicating(model, x):
    loss = squares(model, x)
    dist.all_reduce(loss.detach())
    return loss


BAD_REFERENCES = {
    "order": (lambda m, x, mesh: (x, m, squares), "needs an nn.Module first, not Tensor"),
    "function": (lambda m, x, mesh: (m, squares, x), "needs a function third"),
    "sharded": (lambda m, x, mesh: (distribute_module(m, mesh), x, squares), "already sharded"),
    "wrapped": (lambda m, x, mesh: (DistributedDataParallel(m), x, squares), "already wrapped"),
    "meta": (lambda m, x, mesh: (m.to("meta"), x, squares), "has no values yet"),
    "lazy": (lambda m, x, mesh: (nn.LazyLinear(2), x, squares), "has no values yet"),
    "closure": (lambda m, x, mesh: (m, x, lambda _, x: squares(m, x)), "use its first argument"),
    "collective": (lambda m, x, mesh: (m, x, communicating), "called the collective allreduce"),
    "raises": (lambda m, x, mesh: (m, x.T, squares), "in float64 on CPU, but it raised Runtime"),
    "no_loss": (lambda m, x, mesh: (m, x, lambda m, x: m(x)), "did not return a scalar"),
    "nothing": (lambda m, x, mesh: (m, x, lambda m, x: None), "returned no tensor"),
    "nan": (lambda m, x, mesh: (m, x * torch.nan, squares), "NaN even in float64"),
    "overflow": (
        lambda m, x, mesh: (m.half(), x.half(), lambda m, x: squares(m, x) * 1e9),
        "overflows torch.float16 in the unsharded model too",
    ),
}


@pytest.mark.parametrize("case", BAD_REFERENCES)
def test_a_bad_reference_is_reported_by_the_check(world, case):
    make, expected = BAD_REFERENCES[case]
    reference = Reference(*make(make_mlp(), make_rows(), world.mesh(tp=-1)))
    with pytest.raises(CannotCompare, match=expected):
        reference.assert_matches(make_mlp(), replicated=True)


def test_a_bad_compute_dtype_on_one_rank(world):
    dtype = "bf16" if world.rank == 1 else None
    reference = Reference(make_mlp(), make_rows(), squares, compute_dtype=dtype)
    with pytest.raises(CannotCompare, match=r"^rank 1: compute_dtype='bf16' is not"):
        reference.assert_matches(make_mlp())


@pytest.mark.parametrize("sections", [0, [], [4, -1]])
def test_fused_needs_sections(sections):
    with pytest.raises(CannotCompare, match="give the number of equal sections"):
        Fused(0, sections)
