"""The planner refuses what it would get wrong: on every rank, at once, and with the remedy."""

from dataclasses import replace

import pytest
from torch import nn
from torch.distributed.tensor import DTensor

from pytest_distparallel.suites.models.families import PLANS, UNSUPPORTED, Plan
from pytest_distparallel.suites.models.planner import CannotShard, shard
from pytest_distparallel.suites.models.tiny import FAMILIES, make_model
from pytest_distparallel.suites.tensor_parallel.traffic import costs


def state_of(model):
    """Equal before and after only if no module, parameter, value or width was changed."""
    widths = [getattr(module, "split_size", None) for module in model.modules()]
    values = [(id(p), p.detach().cpu().numpy().tobytes()) for p in model.parameters()]
    return list(model.named_modules()), widths, values


def assert_refused(model, mesh, message, plan=None):
    __tracebackhide__ = True
    before = state_of(model)
    with costs(), pytest.raises(CannotShard, match=message):
        shard(model, mesh, plan)
    assert state_of(model) == before


@pytest.fixture
def mesh(world):
    return world.mesh(tp=-1)


@pytest.mark.parametrize("plan", [None, Plan(("*.layer_1",), ("*.layer_2",))], ids=["auto", "own"])
def test_an_unsupported_family_is_refused(world, mesh, transformers, plan):
    config = transformers.XLNetConfig(vocab_size=9, d_model=8, n_layer=1, n_head=2, d_inner=8)
    model = transformers.XLNetModel(config).to(world.device)

    assert_refused(model, mesh, "xlnet family.*three-dimensional parameters. Run it whole", plan)


@pytest.mark.world(1)
def test_every_listed_family_is_one_that_transformers_knows(transformers):
    assert {*PLANS, *UNSUPPORTED} <= set(transformers.CONFIG_MAPPING.keys())


def test_a_family_with_no_plan_is_refused_however_like_its_name(world, mesh, transformers):
    model = make_model(transformers, "gpt_neox_japanese", world)

    assert_refused(model, mesh, r"gpt_neox_japanese family.*only for gpt2, gpt_neox.*plan=Plan\(")


def test_a_model_of_no_family_is_refused(world, mesh):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(world.device)

    assert_refused(model, mesh, r"Sequential has no config.model_type.*pass plan=Plan\(")


def test_a_supported_model_that_is_named_like_an_unsupported_one_passes(world, mesh, transformers):
    model = make_model(transformers, "llama", world)
    model.__class__ = type("XLNetModel", (type(model),), {})

    shard(model, mesh)

    assert isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        pytest.param(PLANS["llama"], r"'\*.q_proj' matches no linear.* \*.c_attn, ", id="foreign"),
        pytest.param(Plan(), r"needs both columns and rows.* \*.c_attn, ", id="empty"),
        pytest.param(
            replace(PLANS["gpt2"], rows=("*.attn.c_proj", "*.mlp.cproj")),
            r"'\*.mlp.cproj' matches no linear",
            id="one-typo",
        ),
        pytest.param(
            replace(PLANS["gpt2"], widths=("*.attn.width",)), "matches no attribute", id="width"
        ),
        pytest.param(
            replace(PLANS["gpt2"], columns=("*.mlp.*",)), "mlp.c_proj in two ways", id="overlap"
        ),
    ],
)
def test_a_plan_that_does_not_match_is_refused(world, mesh, transformers, plan, message):
    assert_refused(make_model(transformers, "gpt2", world), mesh, message, plan)


@pytest.mark.parametrize(
    "what", ["heads", "key-value heads", "outputs"], ids=["heads", "key-heads", "mlp"]
)
def test_sizes_that_do_not_divide_are_refused(world, mesh, transformers, what):
    if world.size == 1:
        pytest.skip("one rank divides everything")
    odd = world.size + 1
    family, options = {
        "heads": ("gpt_neox", {"heads": odd}),
        "key-value heads": ("llama", {"heads": odd * world.size, "num_key_value_heads": odd}),
        "outputs": ("gpt2", {"hidden": odd}),
    }[what]
    model = make_model(transformers, family, world, num_hidden_layers=1, **options)

    assert_refused(
        model, mesh, f"{world.size} ranks cannot share {odd} {what}.*: use a .* size of 1"
    )


def test_a_mesh_of_two_dimensions_is_refused(world, transformers):
    model = make_model(transformers, "gpt2", world)

    assert_refused(model, world.mesh(dp=1, tp=-1), r"2 dimensions: pass one, as in mesh\['tp'\]")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_matrix_in_a_layer_shrinks_once(world, mesh, transformers, family):
    model = make_model(transformers, family, world)

    def matrices():
        return {n: p for n, p in model.named_parameters() if ".1." in n and p.ndim == 2}

    shares = {name: matrix.numel() // world.size for name, matrix in matrices().items()}
    with costs():
        shard(model, mesh)
    with pytest.raises(CannotShard, match="already sharded"):
        shard(model, mesh)

    assert len(shares) >= 4
    assert {name: matrix.to_local().numel() for name, matrix in matrices().items()} == shares
