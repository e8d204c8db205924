"""parallelize_module applies a plan to the modules that its keys name, and to no others."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInputOutput,
    RowwiseParallel,
    parallelize_module,
)

from pytest_distparallel.suites.tensor_parallel.modules import (
    Twin,
    make_input,
    make_mlp,
    make_stack,
    mlp_plan,
    placements,
    share,
)
from pytest_distparallel.suites.tensor_parallel.traffic import costs

MEGATRON = {
    "up.weight": Shard(0),
    "up.bias": Shard(0),
    "down.weight": Shard(1),
    "down.bias": Replicate(),
}


def gathered():
    return ColwiseParallel(output_layouts=Replicate())


def sharded_layers(model):
    return {name.rpartition(".")[0] for name in placements(model)}


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        pytest.param(["0.up", "0.down"], {"0.up", "0.down"}, id="dotted"),
        pytest.param(["1.*"], {"1.up", "1.down"}, id="star"),
        pytest.param(["0.??"], {"0.up"}, id="question-mark"),
        pytest.param(["[1-9].down"], {"1.down"}, id="range"),
    ],
)
def test_keys_choose_the_layers(world, mesh, keys, layers):
    model = make_stack(world)
    twin = Twin(model, make_input(world), world)

    parallelize_module(model, mesh, {key: gathered() for key in keys})

    assert sharded_layers(model) == layers
    twin.assert_same_step()


def test_keys_name_direct_children(world, mesh):
    model = make_mlp(world)
    twin = Twin(model, make_input(world), world)

    parallelize_module(model, mesh, {"up": gathered(), "down": gathered()})

    assert placements(model) == dict.fromkeys(MEGATRON, Shard(0))
    twin.assert_same_step()


def test_wildcards_work_at_two_depths(world, mesh):
    model = make_stack(world)
    twin = Twin(model, make_input(world), world)

    parallelize_module(model, mesh, {"*.u?": ColwiseParallel(), "[01].d*": RowwiseParallel()})

    assert [placements(mlp) for mlp in model] == [MEGATRON, MEGATRON]
    twin.assert_same_step()


def test_the_empty_key_styles_the_root_beside_its_children(world, mesh):
    model = make_mlp(world)
    twin = Twin(model, make_input(world), world)
    root = PrepareModuleInputOutput(
        input_layouts=Shard(0),
        desired_input_layouts=Replicate(),
        output_layouts=Replicate(),
        desired_output_layouts=Shard(1),
    )

    parallelize_module(model, mesh, {"": root, **mlp_plan()})

    assert placements(model) == MEGATRON
    twin.assert_same_step(takes=Shard(0), gives=Shard(1))


def test_a_key_that_matches_nothing_warns_and_the_others_apply(world, mesh):
    model = make_mlp(world)
    twin = Twin(model, make_input(world), world)

    with pytest.warns(UserWarning, match="sideways"):
        parallelize_module(model, mesh, {"sideways": gathered(), **mlp_plan()})

    assert placements(model) == MEGATRON
    twin.assert_same_step()


def test_no_plan_warns_and_shards_nothing(world, mesh):
    model = make_mlp(world)

    with pytest.warns(UserWarning, match="No parallelize_plan"):
        assert parallelize_module(model, mesh) is model

    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_the_mesh_may_come_from_the_context(world, mesh):
    model = make_mlp(world)
    twin = Twin(model, make_input(world), world)

    with mesh:
        parallelize_module(model, parallelize_plan=mlp_plan())

    assert {parameter.device_mesh for parameter in model.parameters()} == {mesh}
    twin.assert_same_step()


@pytest.mark.parametrize("source", ["first", "last"])
def test_the_source_rank_supplies_the_weights(world, mesh, source):
    model = make_mlp(world, seed=world.rank)
    options = {"first": {}, "last": {"src_data_rank": world.size - 1}}[source]

    with costs(scatter=3, broadcast=1):
        parallelize_module(model, mesh, mlp_plan(), **options)

    assert_holds_its_share_of(make_mlp(world, seed=options.get("src_data_rank", 0)), model, world)


def test_without_a_source_rank_each_cuts_its_own_weights(world, mesh):
    model = make_mlp(world, seed=world.rank)

    with costs():
        parallelize_module(model, mesh, mlp_plan(), src_data_rank=None)

    assert_holds_its_share_of(make_mlp(world, seed=world.rank), model, world)


def assert_holds_its_share_of(whole, sharded, world):
    for name, layout in MEGATRON.items():
        expected = share(whole.get_parameter(name), layout, world)
        assert torch.equal(sharded.get_parameter(name).to_local(), expected), name
