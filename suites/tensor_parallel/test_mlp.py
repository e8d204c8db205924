"""Megatron's split of an MLP: columns first, then rows, with one collective between layers."""

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.tensor_parallel.modules import Twin, make_input, make_mlp, mlp_plan
from pytest_distparallel.suites.tensor_parallel.traffic import costs


def test_training_costs_one_all_reduce_each_way(world, mesh):
    model = make_mlp(world)
    twin = Twin(model, make_input(world), world)

    parallelize_module(model, mesh, mlp_plan())

    twin.assert_same_step(forward={"all_reduce": 1}, backward={"all_reduce": 1})


def test_sequence_parallelism_splits_each_all_reduce_in_two(world, mesh):
    model = make_mlp(world)
    twin = Twin(model, make_input(world), world)
    halves = {"all_gather": 1, "reduce_scatter": 1}

    parallelize_module(model, mesh, mlp_plan(Shard(1)))

    twin.assert_same_step(takes=Shard(1), gives=Shard(1), forward=halves, backward=halves)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_matches(world, mesh, mode):
    model, x = make_mlp(world), make_input(world)
    reference = Reference(model, x, lambda model, x: model(x))

    with mode():
        output = parallelize_module(model, mesh, mlp_plan())(x)

    assert not output.requires_grad
    reference.assert_outputs_match(model, output)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_costs_one_all_reduce(world, mesh, mode):
    if world.size == 1:
        pytest.skip("one rank has nobody to communicate with")
    model, x = make_mlp(world), make_input(world)

    with mode():
        parallelize_module(model, mesh, mlp_plan())
        with costs(all_reduce=1):
            model(x).sum()
