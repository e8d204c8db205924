"""A correct mixture of experts raises no alarm, and a fault in one expert never passes unsaid.

PARITY_SEEDS sets how many models and batches are tried.
"""

import os
from functools import partial

import pytest
import torch
from parity_models import sgd
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, MixtralConfig

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.expert_parallel import training
from pytest_distparallel.suites.expert_parallel.data_parallel import ddp
from pytest_distparallel.suites.expert_parallel.meshes import make_meshes
from pytest_distparallel.suites.expert_parallel.sharding import shard
from pytest_distparallel.suites.gpt.dtensors import local

pytestmark = pytest.mark.world(2)
FAULTS = {torch.float32: 1.01, torch.bfloat16: 1.25, torch.float16: 1.25}


def split_attention(world, model, prefix, inputs, output):
    """Partial sums round differently from whole ones, so this run breaks near-ties its own way."""
    plan = {f"{prefix}.{name}": ColwiseParallel() for name in inputs}
    plan[f"{prefix}.{output}"] = RowwiseParallel()
    parallelize_module(model, world.mesh(tp=-1), plan, src_data_rank=None)


def expert_parallel(world, seed, dtype):
    model, batch = training.model_and_batch(world, stacked=True, seed=seed, dtype=dtype)
    reference, meshes = Reference(model, batch, training.loss_fn), make_meshes(world)
    shard(model, meshes)
    wrapped = ddp(model, meshes)
    loss = training.backward(wrapped, batch, meshes)
    gradient = max(local(model.blocks["1"].mlp.experts.up_weight.grad), key=torch.norm)
    return lambda: reference.assert_matches(wrapped, loss), gradient


def tensor_parallel(world, seed, dtype):
    model, batch = training.model_and_batch(world, seed=seed, dtype=dtype)
    reference = Reference(model, batch, training.loss_fn)
    split_attention(world, model, "blocks.*.attention", ["query", "key", "value"], "output")
    loss = training.loss_fn(model, batch)
    loss.backward()
    gradients = [expert.down.weight.grad for expert in model.blocks["0"].mlp.experts]
    # Now and then an expert gets no token, which says nothing of its own parameters.
    idle = [name for name, p in model.named_parameters() if "experts" in name and not p.grad.any()]
    check = partial(reference.assert_matches, model, loss, allow_weak=idle)
    return check, max(gradients, key=torch.norm)


def mixtral(world, seed, dtype):
    def loss_fn(model, ids):
        return model(input_ids=ids, labels=ids, output_router_logits=True).loss

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = MixtralConfig(vocab_size=64, num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, ids = AutoModelForCausalLM.from_config(config).to(dtype), torch.randint(64, (4, 16))
    reference = Reference(model, ids, loss_fn)
    projections = ["q_proj", "k_proj", "v_proj"]
    split_attention(world, model, "model.layers.*.self_attn", projections, "o_proj")
    loss = loss_fn(model, ids)
    loss.backward()
    gradients = model.model.layers[0].mlp.experts.gate_up_proj.grad
    return lambda: reference.assert_matches(model, loss), max(gradients, key=torch.norm)


def two_steps(world, seed, dtype):
    model, batch = training.model_and_batch(world, stacked=True, seed=seed, dtype=dtype)
    reference = Reference(model, batch, training.loss_fn)
    split_attention(world, model, "blocks.*.attention", ["query", "key", "value"], "output")
    for _ in range(2):
        model.zero_grad()
        training.loss_fn(model, batch).backward()
        sgd(model).step()
    # 16 bits cannot hold the smallest updates.
    small = [] if dtype == torch.float32 else ["*"]
    return lambda: reference.assert_weights_match(model, sgd, steps=2, allow_weak=small), None


LAYOUTS = [expert_parallel, tensor_parallel, mixtral, two_steps]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PARITY_SEEDS", "4"))))
@pytest.mark.parametrize("dtype", FAULTS, ids=str)
def test_right_passes_and_wrong_does_not(world, dtype, seed):
    check, gradient = LAYOUTS[seed % len(LAYOUTS)](world, seed, dtype)
    check()

    if gradient is not None:
        gradient *= FAULTS[dtype]
        with pytest.raises(WrongResult, match=r"first wrong gradient is \S*experts"):
            check()
