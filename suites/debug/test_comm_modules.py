"""CommDebugMode credits collectives to modules, and records how their parameters are sharded."""

import json

import pytest
import torch
from torch import nn
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import parallelize_module

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard
from pytest_distparallel.suites.tensor_parallel.modules import (
    bumpy_loss,
    make_input,
    make_mlp,
    make_stack,
    mlp_plan,
    sgd,
)
from pytest_distparallel.suites.tensor_parallel.traffic import by_name

# CommDebugMode's hooks draw this from a module whose inputs are integers.
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


def credited(mode):
    """A line for each module that is credited with collectives, as `name: forward | backward`."""

    def listed(counts):
        return ", ".join(f"{count} {op}" for op, count in sorted(by_name(counts).items())) or "-"

    return "".join(
        f"{name}: {listed(passes['forward'])} | {listed(passes['backward'])}\n"
        for name, passes in sorted(mode.comm_module_counts.items())
    )


def traced_mlp(world):
    model, x = make_mlp(world), make_input(world).requires_grad_()
    reference = Reference(model, x, lambda model, x: bumpy_loss(model(x)))
    parallelize_module(model, world.mesh(tp=-1), mlp_plan())
    with CommDebugMode() as mode:
        loss = bumpy_loss(model(x))
        loss.backward()
    reference.assert_matches(model, loss, batch=x)
    return mode


def traced_gpt(world, **options):
    config = GPTConfig.fitting(tp=world.size)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)
    shard(model, world.mesh(tp=-1), **options)
    with CommDebugMode() as mode:
        loss = loss_fn(model, batch)
        loss.backward()
    reference.assert_matches(model, loss)
    return model, mode


def collectives_of_a_step(model):
    with CommDebugMode() as mode:
        sgd(model).step()
    return by_name(mode.get_comm_counts())


def test_recorded_shardings_and_parameters_are_the_models(world, expecttest):
    model = parallelize_module(make_mlp(world), world.mesh(tp=-1), mlp_plan())

    with CommDebugMode() as mode:
        model(make_input(world))

    for path, parameter in model.named_parameters(prefix="MLP"):
        module, _, name = path.rpartition(".")
        assert torch.equal(mode.get_parameter_info()[module][name].to_local(), parameter.to_local())
    shardings = "".join(f"{name}: {how}\n" for name, how in mode.get_sharding_info().items())
    expecttest.assert_expected_inline(
        shardings,
        """\
MLP.up.weight: (Shard(dim=0),)
MLP.up.bias: (Shard(dim=0),)
MLP.down.weight: (Shard(dim=1),)
MLP.down.bias: (Replicate(),)
""",
    )


def test_entering_again_resets_the_shardings(world):
    mesh, mode = world.mesh(tp=-1), CommDebugMode()
    single = parallelize_module(make_mlp(world), mesh, mlp_plan())
    stack = parallelize_module(make_stack(world), mesh, mlp_plan(prefix="*."))

    with mode:
        single(make_input(world))
    with mode:
        stack(make_input(world))

    expected = {name: p.placements for name, p in stack.named_parameters(prefix="Sequential")}
    assert len(expected) == 8
    assert mode.get_sharding_info() == expected


def test_mlp_table(world, several_ranks, expecttest, tmp_path):
    traced_mlp(world).log_comm_debug_tracing_table_to_file(tmp_path / "table", noise_level=0)

    expecttest.assert_expected_inline(
        (tmp_path / "table").read_text(),
        """\
Global
  FORWARD PASS
    *c10d_functional.all_reduce: 1
  BACKWARD PASS
    *c10d_functional.all_reduce: 1
    MLP
      FORWARD PASS
        *c10d_functional.all_reduce: 1
      BACKWARD PASS
        *c10d_functional.all_reduce: 1
        MLP.up
          BACKWARD PASS
            *c10d_functional.all_reduce: 1
        MLP.down
          FORWARD PASS
            *c10d_functional.all_reduce: 1
""",
    )


def test_mlp_json_credits_the_layer_its_parent_and_the_total(world, several_ranks, tmp_path):
    traced_mlp(world).generate_json_dump(tmp_path / "trace.json", noise_level=1)

    total = json.loads((tmp_path / "trace.json").read_text())
    (mlp,) = total["children"]
    up, down = mlp["children"]
    one = [["c10d_functional.all_reduce", 1]]
    assert [node["fqn"] for node in (mlp, up, down)] == ["MLP", "MLP.up", "MLP.down"]
    assert [node["collectives_forward"] for node in (total, mlp, up, down)] == [one, one, [], one]
    assert [node["collectives_backward"] for node in (total, mlp, up, down)] == [one, one, one, []]
    assert dict(down["parameters"]) == {"weight": "(Shard(dim=1),)", "bias": "(Replicate(),)"}


def test_gpt_trace(world, several_ranks, expecttest):
    model, mode = traced_gpt(world)

    expecttest.assert_expected_inline(
        credited(mode),
        """\
GPT: 1 all_gather, 5 all_reduce | 5 all_reduce
GPT.blocks.0: 2 all_reduce | 2 all_reduce
GPT.blocks.0.attention: 1 all_reduce | 1 all_reduce
GPT.blocks.0.attention.output: 1 all_reduce | -
GPT.blocks.0.attention.query: - | 1 all_reduce
GPT.blocks.0.mlp: 1 all_reduce | 1 all_reduce
GPT.blocks.0.mlp.down: 1 all_reduce | -
GPT.blocks.0.mlp.up: - | 1 all_reduce
GPT.blocks.1: 2 all_reduce | 2 all_reduce
GPT.blocks.1.attention: 1 all_reduce | 1 all_reduce
GPT.blocks.1.attention.output: 1 all_reduce | -
GPT.blocks.1.attention.query: - | 1 all_reduce
GPT.blocks.1.mlp: 1 all_reduce | 1 all_reduce
GPT.blocks.1.mlp.down: 1 all_reduce | -
GPT.blocks.1.mlp.up: - | 1 all_reduce
GPT.embed: 1 all_reduce | -
GPT.embed.tokens: 1 all_reduce | -
GPT.head: 1 all_gather | 1 all_reduce
Global: 1 all_gather, 5 all_reduce | 5 all_reduce
""",
    )
    assert collectives_of_a_step(model) == {}


def test_sequence_parallel_gpt_trace(world, several_ranks, expecttest):
    model, mode = traced_gpt(world, sequence_parallel=True)

    expecttest.assert_expected_inline(
        credited(mode),
        """\
GPT: 6 all_gather, 1 all_reduce, 4 reduce_scatter | 5 all_gather, 5 reduce_scatter
GPT.blocks.0: 2 all_gather, 2 reduce_scatter | 2 all_gather, 2 reduce_scatter
GPT.blocks.0.attention: 1 all_gather, 1 reduce_scatter | 1 all_gather, 1 reduce_scatter
GPT.blocks.0.attention.output: 1 reduce_scatter | 1 all_gather
GPT.blocks.0.attention.query: - | 1 reduce_scatter
GPT.blocks.0.mlp: 1 all_gather, 1 reduce_scatter | 1 all_gather, 1 reduce_scatter
GPT.blocks.0.mlp.down: 1 reduce_scatter | 1 all_gather
GPT.blocks.0.mlp.up: - | 1 reduce_scatter
GPT.blocks.1: 2 all_gather, 2 reduce_scatter | 2 all_gather, 2 reduce_scatter
GPT.blocks.1.attention: 1 all_gather, 1 reduce_scatter | 1 all_gather, 1 reduce_scatter
GPT.blocks.1.attention.output: 1 reduce_scatter | 1 all_gather
GPT.blocks.1.attention.query: - | 1 reduce_scatter
GPT.blocks.1.mlp: 1 all_gather, 1 reduce_scatter | 1 all_gather, 1 reduce_scatter
GPT.blocks.1.mlp.down: 1 reduce_scatter | 1 all_gather
GPT.blocks.1.mlp.up: - | 1 reduce_scatter
GPT.embed: 1 all_reduce | 1 all_gather
GPT.embed.tokens: 1 all_reduce | -
GPT.head: 2 all_gather | 1 reduce_scatter
Global: 6 all_gather, 1 all_reduce, 4 reduce_scatter | 5 all_gather, 5 reduce_scatter
""",
    )
    # Each norm saw a part of the sequence, so the step must sum its weight's and bias's gradients.
    norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm)]
    assert collectives_of_a_step(model) == {"all_reduce": 2 * len(norms)}


@pytest.mark.world(1)
def test_a_module_may_run_twice(world):
    model, x = make_mlp(world), make_input(world)

    with CommDebugMode() as mode:
        model(model(x))

    assert list(mode.get_parameter_info()) == ["MLP.up", "MLP.down"]
