"""Models as large ones are built: on the meta device, or flattened by FSDP1."""

from functools import partial

import pytest
import torch
from parity_models import backward, fsdp, make_mlp, make_rows, sgd, squares
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Reference

pytestmark = [pytest.mark.world(4), pytest.mark.filterwarnings("ignore::FutureWarning")]
X = make_rows()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.register_buffer("gains", torch.arange(1.0, 6), persistent=False)
        self.eval()

    def forward(self, x):
        return self.last(self.norm(self.first(x) * self.gains).tanh())


def on_meta():
    with torch.device("meta"):
        return Tied()


def initialised(world, gains=1.0):
    """As a large model is: each rank draws its own shards, and no rank ever has the whole."""
    model = fsdp(on_meta(), world.mesh(dp=-1)).to_empty(device="cpu")
    torch.manual_seed(world.rank)
    for parameter in model.parameters():
        parameter.detach().to_local().normal_()
    model.norm.reset_running_stats()
    model.norm.running_mean += 0.5
    model.gains.copy_(gains * torch.arange(1.0, 6))
    return model


def with_meta_weights():
    model = on_meta()
    model.gains = torch.arange(1.0, 6)
    return model


@pytest.mark.parametrize("make_model", [Tied, with_meta_weights])
def test_a_model_that_never_exists_whole(world, make_model):
    model = initialised(world)
    before = torch.get_rng_state()
    reference = Reference.from_sharded(model, make_model, X, squares)
    assert torch.equal(torch.get_rng_state(), before)

    backward(model, X.chunk(4)[world.rank])
    reference.assert_matches(model)
    sgd(model).step()
    reference.assert_weights_match(model, sgd)
    model.last.bias.grad *= 2
    with pytest.raises(WrongResult, match=r"last\.bias .*exactly 2x"):
        reference.assert_matches(model)


def test_a_buffer_that_to_empty_spoiled_is_not_copied(world):
    model = initialised(world, gains=0.3)
    reference = Reference.from_sharded(model, Tied, X, squares)
    backward(model, X.chunk(4)[world.rank])
    with pytest.raises(WrongResult, match=r"other values than make_model\(\) in gains"):
        reference.assert_matches(model)


def test_replicas_that_each_rank_drew_for_itself(world):
    model = make_mlp()
    model.down.bias.data += world.rank == 3
    with pytest.raises(WrongResult, match=r"copies of down\.bias differ before any step"):
        Reference.from_sharded(model, make_mlp, X, squares)


def test_shards_cut_by_hand_under_other_names(world):
    whole, own = nn.Linear(5, 8), nn.Sequential(nn.Linear(5, 2))
    own[0].weight.data += world.rank
    kept = whole.weight.clone()
    make = partial(Reference.from_sharded, own, lambda: whole, X, lambda model, x: model(x))
    shards = {"output": (world.group, [Shard(1)]), "*": (world.group, [Shard(0)])}
    with pytest.raises(CannotCompare, match=r"(?s)map it with names=.*no rank holds it"):
        make()
    with pytest.raises(CannotCompare, match=r"\(2, 5\) instead of \(8, 5\).*declare it in shards="):
        make(names={"0": ""})
    reference = make(names={"0": ""}, shards=shards)
    reference.assert_outputs_match(own, own(X), names={"0": ""}, shards=shards)
    assert torch.equal(whole.weight, kept)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (lambda model: (model, Tied()), "must be a function that builds"),
        (lambda model: (model, lambda: None), "returned NoneType"),
        (lambda model: (model, lambda: model), "returned a sharded model"),
        (lambda model: (model, lambda: 1 / 0), "ZeroDivisionError"),
        (lambda model: (model, on_meta), "build the model on a real device"),
        (lambda model: (on_meta(), Tied), "on the meta device: give it values"),
    ],
)
def test_misuse_is_refused_on_every_rank(world, arguments, expected):
    with pytest.raises(CannotCompare, match=expected):
        Reference.from_sharded(*arguments(initialised(world)), X, squares)


@pytest.mark.parametrize("make", [initialised, lambda world: on_meta()])
def test_the_constructors_refusals_lead_to_from_sharded(world, make):
    model = make(world)
    with pytest.raises(CannotCompare, match=r"Reference\.from_sharded\(model, make_model"):
        Reference(model, X, squares).assert_matches(model)


def flattened(world, model, **options):
    if options.get("sharding_strategy") is ShardingStrategy.HYBRID_SHARD:
        options["device_mesh"] = world.mesh(replicate=2, shard=2)
    return FSDP(model, device_id=world.device, **options)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.1, eps=1e-12)


@pytest.mark.parametrize("use_orig_params", [True, False])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"])
def test_fsdp1(world, strategy, use_orig_params):
    options = {"sharding_strategy": ShardingStrategy[strategy], "use_orig_params": use_orig_params}
    options["auto_wrap_policy"] = ModuleWrapPolicy([nn.Linear])
    model, own = make_mlp(), X.chunk(4)[world.rank]
    reference = Reference(model, X, squares)
    model = flattened(world, model, **options)
    with torch.no_grad():
        reference.assert_modules_match(model, partial(model, X))
    backward(model, own)
    reference.assert_matches(model)

    optimizer = adam(model)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad *= 2
    with pytest.raises(WrongResult, match=r"(?s)exactly 2x.*4 of 4 gradients"):
        reference.assert_matches(model)
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(WrongResult, match=r"\(exp_avg\) is wrong .*exactly 2x"):
        reference.assert_weights_match(model, adam)


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1_with_tied_weights_in_mixed_precision_from_its_shards(world, use_orig_params):
    precision = MixedPrecision(torch.bfloat16, torch.float32)

    def make_model():
        model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
        model[2].weight = model[0].weight
        return model

    model = flattened(
        world, make_model(), use_orig_params=use_orig_params, mixed_precision=precision
    )
    reference = Reference.from_sharded(model, make_model, X, squares, compute_dtype=torch.bfloat16)
    backward(model, X.chunk(4)[world.rank])
    reference.assert_matches(model)
    sgd(model).step()
    reference.assert_weights_match(model, sgd)


def test_fsdp1_keeps_no_state_for_an_empty_shard(world):
    model = make_mlp()
    reference = Reference(model, X, squares)
    optimizer = adam(model := flattened(world, model, use_orig_params=True))
    backward(model, X.chunk(4)[world.rank])
    optimizer.step()
    optimizer.zero_grad()
    reference.assert_weights_match(model, adam)


def test_fsdp1_with_its_parameters_summoned(world):
    model = make_mlp()
    reference = Reference(model, X, squares)
    model = flattened(world, model, use_orig_params=True)
    backward(model, X.chunk(4)[world.rank])
    with FSDP.summon_full_params(model), pytest.raises(CannotCompare, match="check outside it"):
        reference.assert_matches(model)
    with FSDP.summon_full_params(model, with_grads=True):
        reference.assert_matches(model)
        model.up.bias.grad *= 1 + (world.rank == 2)
        with pytest.raises(WrongResult, match=r"up\.bias on rank 2"):
            reference.assert_matches(model)


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_assert_same_compares_fsdp1s_replicas_and_does_not_gather(world, use_orig_params):
    model = flattened(world, make_mlp(), use_orig_params=use_orig_params)
    backward(model, X)
    with pytest.raises(ValueError, match="no two ranks hold the same part"):
        world.assert_same(model)
    with FSDP.summon_full_params(model):
        world.assert_same(model)
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    model = flattened(world, make_mlp(), use_orig_params=use_orig_params, **hybrid)
    backward(model, X)
    world.assert_same(model)
    for parameter in model.parameters():
        parameter.data += world.rank == 3
    with pytest.raises(WrongResult, match="between rank 1 and rank 3"):
        world.assert_same(model)


def test_assert_same_compares_the_parameters_that_fsdp1_leaves_alone(world):
    model = make_mlp()
    model.up = flattened(world, model.up)
    world.assert_same(model)
    model.down.bias.data += world.rank
    with pytest.raises(WrongResult, match=r"^value\.down\.bias differs"):
        world.assert_same(model)
