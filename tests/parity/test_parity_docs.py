"""The manual's examples run, and its tables list every planted bug."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from parity_models import make_mlp, make_rows, squares
from planted_bugs import BUGS
from planted_context_bugs import BUGS as CONTEXT_BUGS
from planted_expert_bugs import BUGS as EXPERT_BUGS
from torch import nn
from torch.distributed.tensor import Partial, Shard

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Reference
from pytest_distparallel.suites.context_parallel.ring import ring_attention
from pytest_distparallel.suites.context_parallel.sharding import (
    own_batch,
    shard_context,
    sum_gradients,
)
from pytest_distparallel.suites.context_parallel.split import Split
from pytest_distparallel.suites.expert_parallel import training
from pytest_distparallel.suites.expert_parallel.dispatch import dispatch
from pytest_distparallel.suites.expert_parallel.sharding import count_whole_batch
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch, token_loss
from pytest_distparallel.suites.gpt.experts import mixtures
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model

IMPORTED = {"Reference": Reference, "Partial": Partial, "Shard": Shard}
PAGE = Path(__file__).parents[2] / "docs" / "parity.md"


@pytest.mark.world(4)
def test_the_first_example_is_a_check_in_ten_lines(world):
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    scope = {"make_model": make_mlp, "make_batch": make_rows, "loss_fn": squares}
    exec(example, scope)
    scope["test_tensor_parallel"](world)
    assert len([line for line in example.splitlines() if line]) <= 10


def example_after(words):
    return re.search(r"```python\n(.*?)```", PAGE.read_text().partition(words)[2], re.DOTALL)[1]


@pytest.mark.world(2)
def test_the_recipe_for_fsdp2(world):
    scope = {**IMPORTED, "make_model": make_mlp, "make_batch": make_rows, "loss_fn": squares}
    exec(example_after("### Data parallelism and FSDP2"), scope)
    scope["test_fsdp2"](world)


@pytest.mark.world(2)
def test_the_recipe_for_the_meta_device(world):
    def make_model():
        return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))

    def initialise(model):
        for layer in model[0], model[2]:
            layer.reset_parameters()

    scope = {**IMPORTED, "torch": torch, "make_model": make_model, "initialise": initialise}
    scope |= {"make_batch": make_rows, "loss_fn": squares}
    exec(example_after("### A model that starts on the meta device"), scope)
    scope["test_meta_initialisation"](world)


def test_the_example_of_an_inconclusive_check():
    model, x = make_mlp(), make_rows()
    nn.init.zeros_(model.down.weight)
    reference = Reference(model, x, squares)
    squares(model, x).backward()
    with pytest.raises(CannotCompare) as caught:
        reference.assert_matches(model)
    assert f"```text\n{caught.value}\n```" in PAGE.read_text()


@pytest.mark.world(2)
def test_the_recipe_for_experts(world):
    model, batch = training.model_and_batch(world, stacked=True)

    def shard_experts(model, ep):
        for mixture in mixtures(model):
            stacks = mixture.experts
            for name, stack in list(stacks.named_parameters()):
                stacks.register_parameter(name, nn.Parameter(stack.chunk(2)[world.rank].detach()))
            stacks.forward = partial(dispatch, stacks.unstack(), group=ep.get_group())
            count_whole_batch(mixture, ep)

    scope = {**IMPORTED, "make_model": lambda: model, "make_batch": lambda: batch}
    scope |= {"loss_fn": training.loss_fn, "shard_experts": shard_experts}
    scope["summed_loss"] = lambda m, own: training.share_of_loss(m(own.tokens), own.targets, 1)
    exec(example_after("## Experts"), scope)
    scope["test_expert_parallel"](world)


@pytest.mark.world(2)
def test_the_recipe_for_context_parallelism(world):
    config = GPTConfig(context=12)
    split = partial(Split, length=config.context, zigzag=True)
    scope = {
        **IMPORTED,
        "make_model": lambda: make_model(config, world.device),
        "make_batch": lambda: make_batch(config, world.device),
        "loss_fn": loss_fn,
        "split_attention": lambda model, group: shard_context(model, split(group), ring_attention),
        "cut": lambda batch, group: own_batch(batch, split(group)),
        "summed_loss": lambda model, own: token_loss(model(own.tokens), own.targets, 1),
        "sum_gradients": sum_gradients,
    }
    exec(example_after("## Context parallelism"), scope)
    scope["test_context_parallel"](world)


def test_the_example_of_an_own_step():
    model, batches = make_mlp(), [make_rows(seed=seed).chunk(2) for seed in range(3)]
    scope = {"torch": torch, "loss_fn": squares, "model": model, "batches": batches}
    scope["reference"] = Reference(model, make_rows(), squares)
    definition, _, check = example_after("For any other loop").rpartition("\n\n")
    exec(definition, scope)
    with pytest.raises(WrongResult, match="never updated"):
        exec(check, scope)
    list(map(scope["step"](model), batches))
    exec(check, scope)


def test_the_table_has_a_row_for_each_bug():
    section = Path(__file__).with_name("README.md").read_text()
    assert f"All {len(BUGS)} are caught" in section
    assert f"The next {len(EXPERT_BUGS | CONTEXT_BUGS)} come" in section
    assert section.count("\n| ") - 4 == len(BUGS | EXPERT_BUGS | CONTEXT_BUGS)
