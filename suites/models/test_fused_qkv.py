"""Each rank must get the Q, K and V of its own heads, whichever way a model fuses them.

Every wrong order here keeps all shapes valid and raises nothing.
"""

from dataclasses import replace

import pytest
import torch

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.models.families import PLANS
from pytest_distparallel.suites.models.fused import to_blocked, to_per_head
from pytest_distparallel.suites.models.inference import logits_of
from pytest_distparallel.suites.models.planner import shard
from pytest_distparallel.suites.models.tiny import HEAD_WIDTH, make_model, make_prompt

NEOX_AS_BLOCKED = replace(
    PLANS["gpt_neox"], columns=("*.dense_h_to_4h",), blocked=("*.query_key_value",)
)
GPT2_AS_PER_HEAD = replace(PLANS["gpt2"], columns=("*.c_fc", "*.c_attn"), blocked=())


@pytest.fixture
def several_ranks(world):
    if world.size == 1:
        pytest.skip("one rank holds every head, so no order of shards can be wrong")


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2"])
def test_a_rank_holds_exactly_its_own_heads(world, transformers, family):
    model = make_model(transformers, family, world)
    heads, mine = 2 * world.size, [2 * world.rank, 2 * world.rank + 1]
    if family == "gpt_neox":
        name = "gpt_neox.layers.1.attention.query_key_value"
        weight = model.get_submodule(name).weight
        slots = [3 * head + part for head in mine for part in range(3)]
    else:
        name = "transformer.h.1.attn.c_attn"
        weight = model.get_submodule(name).weight.T
        slots = [part * heads + head for part in range(3) for head in mine]
    rows = [slot * HEAD_WIDTH + row for slot in slots for row in range(HEAD_WIDTH)]
    expected = weight[rows], model.get_submodule(name).bias[rows]

    shard(model, world.mesh(tp=-1))

    assert torch.equal(model.get_submodule(name).weight.to_local(), expected[0])
    assert torch.equal(model.get_submodule(name).bias.to_local(), expected[1])


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        pytest.param("gpt_neox", NEOX_AS_BLOCKED, id="per-head-cut-as-blocked"),
        pytest.param("gpt2", GPT2_AS_PER_HEAD, id="blocked-cut-as-per-head"),
    ],
)
def test_the_other_layouts_split_is_caught(world, several_ranks, transformers, family, plan):
    model, prompt = make_model(transformers, family, world), make_prompt(world)
    reference = Reference(model, prompt, logits_of)

    shard(model, world.mesh(tp=-1), plan)
    logits = logits_of(model, prompt)

    with pytest.raises(WrongResult):
        reference.assert_outputs_match(model, logits)


def shard_for_blocked_kernels(model, world, per_rank_head_count=()):
    """What an engine whose kernels want Q|K|V does to GPT-NeoX: reorder whole tensors, then cut.

    DeepSpeed once reordered with one rank's head count (fixed in its pull request 2401). So does
    this, for the parameters named in `per_rank_head_count`.
    """
    heads = model.config.num_attention_heads
    local = heads // world.size
    projections = [layer.attention.query_key_value for layer in model.gpt_neox.layers]
    for projection in projections:
        for name, parameter in projection.named_parameters():
            count = local if name in per_rank_head_count else heads
            parameter.data = to_blocked(parameter.data, count)
    shard(model, world.mesh(tp=-1), NEOX_AS_BLOCKED)
    for projection in projections:
        projection.register_forward_hook(lambda _, __, qkv: to_per_head(qkv, local, dim=-1))


def test_reordering_with_the_total_head_count_is_right(world, transformers):
    model, prompt = make_model(transformers, "gpt_neox", world), make_prompt(world)
    reference = Reference(model, prompt, logits_of)

    shard_for_blocked_kernels(model, world)

    reference.assert_outputs_match(model, logits_of(model, prompt))


@pytest.mark.parametrize("spoiled", [["weight", "bias"], ["bias"]], ids="-and-".join)
def test_reordering_with_a_ranks_head_count_is_caught(world, several_ranks, transformers, spoiled):
    model, prompt = make_model(transformers, "gpt_neox", world), make_prompt(world)
    reference = Reference(model, prompt, logits_of)

    shard_for_blocked_kernels(model, world, per_rank_head_count=spoiled)
    logits = logits_of(model, prompt)

    with pytest.raises(WrongResult):
        reference.assert_outputs_match(model, logits)


@pytest.mark.world(1)
@pytest.mark.parametrize(
    ("head_count", "order"),
    [
        (4, "q0 q1 q2 q3 k0 k1 k2 k3 v0 v1 v2 v3"),
        (2, "q0 k0 q2 k2 v0 q1 v2 q3 k1 v1 k3 v3"),
        (1, "q0 k0 v0 q1 k1 v1 q2 k2 v2 q3 k3 v3"),
    ],
    ids=["total", "half", "quarter"],
)
def test_too_low_a_head_count_mixes_q_k_and_v(world, head_count, order):
    stored = [f"{part}{head}" for head in range(4) for part in "qkv"]

    moved = to_blocked(torch.arange(len(stored), device=world.device), head_count)

    assert [stored[index] for index in moved.tolist()] == order.split()
