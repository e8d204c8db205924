"""Hugging Face models give one device's logits and greedy tokens under tensor parallelism."""

import os

import pytest
import torch

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.models.families import Plan
from pytest_distparallel.suites.models.inference import (
    NEW_TOKENS,
    assert_generates_alike_when_sharded,
    logits_of,
)
from pytest_distparallel.suites.models.planner import DoesNotDivide, checked_plan, shard
from pytest_distparallel.suites.models.tiny import FAMILIES, make_model, make_prompt
from pytest_distparallel.suites.tensor_parallel.traffic import costs

VARIABLE = "DISTPARALLEL_MODELS"
DEFAULT_MODELS = ["EleutherAI/pythia-14m", "distilbert/distilgpt2"]


@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, "float32") for family in FAMILIES), ("llama", "bfloat16")]
)
def test_logits_match_at_two_all_reduces_a_layer(world, transformers, family, dtype):
    world.require(*{dtype} - {"float32"})
    model = make_model(transformers, family, world).to(getattr(torch, dtype))
    prompt = make_prompt(world)
    reference = Reference(model, prompt, logits_of)

    shard(model, world.mesh(tp=-1))
    with costs(all_reduce=2 * model.config.num_hidden_layers):
        logits = logits_of(model, prompt)

    reference.assert_outputs_match(model, logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match_with_the_cache(world, transformers, family):
    model, prompt = make_model(transformers, family, world), make_prompt(world)
    key_heads = getattr(model.config, "num_key_value_heads", model.config.num_attention_heads)

    generated = assert_generates_alike_when_sharded(model, prompt, world.mesh(tp=-1))

    assert len(generated.sequences[:, -NEW_TOKENS:].unique()) > len(prompt), "too dull to tell"
    cached = {tuple(layer.keys.shape[1:3]) for layer in generated.past_key_values.layers}
    assert cached == {(key_heads // world.size, generated.sequences.shape[1] - 1)}


def test_a_plan_of_ones_own_shards_another_family(world, transformers):
    model, prompt = make_model(transformers, "bert", world, is_decoder=True), make_prompt(world)
    reference = Reference(model, prompt, logits_of)
    plan = Plan(columns=("*.self.*", "*.intermediate.dense"), rows=("*.output.dense",))

    shard(model, world.mesh(tp=-1), plan)

    reference.assert_outputs_match(model, logits_of(model, prompt))


def named_models():
    names = []
    for name in map(str.strip, os.environ.get(VARIABLE, "").split(",")):
        names += DEFAULT_MODELS if name == "default" else [name]
    reason = f"opt in with {VARIABLE}=default, or with model names or folders joined by commas"
    unset = pytest.param(None, id="unset", marks=pytest.mark.skip(reason=reason))
    return [name for name in dict.fromkeys(names) if name] or [unset]


@pytest.mark.parametrize("name", named_models())
def test_pretrained_model(world, transformers, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    try:
        checked_plan(model, world.size)
    except DoesNotDivide as error:
        pytest.skip(str(error))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The quickest way to learn a language is", return_tensors="pt").input_ids

    assert_generates_alike_when_sharded(
        model.to(world.device), prompt.to(world.device), world.mesh(tp=-1)
    )
