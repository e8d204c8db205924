"""The Prepare styles convert a module's inputs and outputs between layouts, exactly."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    parallelize_module,
)

from pytest_distparallel.suites.tensor_parallel.modules import make_input, share
from pytest_distparallel.suites.tensor_parallel.traffic import costs


class Echo(nn.Module):
    """Returns the arguments that reach it."""

    def forward(self, *args, **kwargs):
        return args, kwargs


def test_sharded_input_arrives_whole(world, mesh):
    whole = make_input(world)
    style = PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Replicate())
    module = parallelize_module(nn.Identity(), mesh, style)

    with costs(all_gather=1):
        arrived = module(share(whole, Shard(0), world))

    assert arrived.placements == (Replicate(),)
    assert torch.equal(arrived.to_local(), whole)
    sliced = arrived.redistribute(mesh, [Shard(0)]).to_local()
    assert torch.equal(sliced, share(whole, Shard(0), world))


def test_whole_output_leaves_as_this_ranks_slice(world, mesh):
    whole = make_input(world)
    style = PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(0))
    module = parallelize_module(nn.Identity(), mesh, style)

    with costs():
        output = module(whole)

    assert torch.equal(output, share(whole, Shard(0), world))


def test_both_hooks_turn_rows_into_positions(world, mesh):
    whole = make_input(world)
    style = PrepareModuleInputOutput(
        input_layouts=Shard(0),
        desired_input_layouts=Replicate(),
        output_layouts=Replicate(),
        desired_output_layouts=Shard(1),
    )
    module = parallelize_module(nn.Identity(), mesh, style)

    with costs(all_gather=1):
        output = module(share(whole, Shard(0), world))

    assert torch.equal(output, share(whole, Shard(1), world))


def first_of_two():
    return PrepareModuleInput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Replicate(), None),
        use_local_output=True,
    )


def test_an_argument_with_no_layout_passes_through(world, mesh):
    whole, other = make_input(world), make_input(world, seed=1)
    module = parallelize_module(Echo(), mesh, first_of_two())

    (first, second), _ = module(share(whole, Shard(0), world), other)

    assert torch.equal(first, whole)
    assert second is other


def test_a_wrong_number_of_arguments_is_refused(world, mesh):
    module = parallelize_module(Echo(), mesh, first_of_two())

    with pytest.raises(ValueError, match="same length"):
        module(make_input(world))


@pytest.mark.world(1)
def test_layout_lists_of_unequal_length_are_refused():
    with pytest.raises(AssertionError, match="same length"):
        PrepareModuleInput(input_layouts=(Shard(0), None), desired_input_layouts=Replicate())


@pytest.mark.parametrize("kind", ["beside-a-positional", "keywords-only", "dtensor"])
def test_each_converted_keyword_costs_one_collective(world, mesh, kind):
    wholes = {"y": make_input(world, seed=1), "z": make_input(world, seed=2)}
    layouts = {"y": Shard(0), "z": Shard(1)}
    given = {name: share(wholes[name], layout, world) for name, layout in layouts.items()}
    if kind == "dtensor":
        given["z"] = DTensor.from_local(given["z"], mesh, [layouts["z"]])
    positional = (make_input(world),) * (kind == "beside-a-positional")
    style = PrepareModuleInput(
        input_layouts=Shard(0) if positional else None,
        desired_input_layouts=Replicate() if positional else None,
        input_kwarg_layouts=layouts,
        desired_input_kwarg_layouts=dict.fromkeys(layouts, Replicate()),
        use_local_output=True,
    )
    module = parallelize_module(Echo(), mesh, style)

    with costs(all_gather=2 + len(positional)):
        args, kwargs = module(*(share(x, Shard(0), world) for x in positional), **given, scale=3)

    assert kwargs.pop("scale") == 3
    for arrived, whole in zip(
        [*args, *kwargs.values()], [*positional, *wholes.values()], strict=True
    ):
        assert torch.equal(arrived, whole)
