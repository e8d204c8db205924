"""Models as they come: transformers' mixtures, flex attention, compiled code and own kernels."""

import functools
import os

import pytest
import torch
import torch.nn.functional as F
from needs import TORCH_RELEASE
from parity_models import backward, fsdp, make_mlp, make_rows, squares
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig, Qwen3MoeConfig

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Reference
from pytest_distparallel.parity.unsharded.modes import grouped_product

# Some parameters are drawn at import.
torch.manual_seed(0)

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "mixtral": functools.partial(MixtralConfig, **SIZES),
    "qwen3": functools.partial(Qwen3MoeConfig, **SIZES, moe_intermediate_size=32, num_experts=16),
}


def language_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.world(2)
@pytest.mark.filterwarnings("ignore::pytest_distparallel.parity.NearTieWarning")
@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1.01), (torch.bfloat16, 1.25)])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_fault_in_one_expert_of_a_stock_mixture(world, family, dtype, fault):
    model = AutoModelForCausalLM.from_config(CONFIGS[family]()).to(dtype)
    ids = torch.randint(64, (4, 16))
    reference = Reference(model, ids, language_loss)
    backward(fsdp(model, world.mesh(dp=-1)), ids.chunk(2)[world.rank], language_loss)
    reference.assert_matches(model)

    if world.rank == 0:
        model.model.layers[1].mlp.experts.down_proj.grad.to_local()[3] *= fault
    with pytest.raises(WrongResult, match=r"1\.mlp\.experts\.down_proj\[3\] on rank 0 \(1\."):
        reference.assert_matches(model)


@pytest.mark.world(2)
@pytest.mark.parametrize("seed", range(int(os.environ.get("PARITY_SEEDS", "1"))))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_llama_needs_no_allowances(world, dtype, seed):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES)).to(dtype)
    ids = torch.randint(64, (4, 16))
    reference = Reference(model, ids, language_loss)
    # With its cache, which is an object of tensors and settings.
    Reference(model, ids, lambda m, ids: m(ids)).assert_outputs_match(
        model, model(ids), replicated=True
    )
    backward(fsdp(model, world.mesh(dp=-1)), ids.chunk(2)[world.rank], language_loss)
    reference.assert_matches(model)


@pytest.mark.parametrize(
    ("setting", "place"),
    [
        ({"attention_dropout": 0.1}, r"layers\.0\.self_attn with attention_dropout=0\.1"),
        ({"router_jitter_noise": 0.2}, r"layers\.0\.mlp with jitter_noise=0\.2"),
    ],
)
def test_randomness_is_traced_to_its_setting(setting, place):
    model = AutoModelForCausalLM.from_config(CONFIGS["mixtral"](**setting))
    with pytest.raises(CannotCompare, match=place):
        Reference(model, torch.randint(64, (2, 8)), language_loss).assert_matches(model)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no F.grouped_mm")
@pytest.mark.parametrize("dimensions", [(2, 2), (2, 3), (3, 2), (3, 3)], ids=str)
def test_the_grouped_product_is_torchs(dimensions):
    left, right = (torch.randn(3, 16, 16)[0 if count == 2 else ...] for count in dimensions)
    ends = None if dimensions == (3, 3) else torch.tensor([4, 4, 16], dtype=torch.int32)
    expected = F.grouped_mm(left, right, offs=ends)
    torch.testing.assert_close(grouped_product(left, right, ends), expected)


class Attention(nn.Module):
    """Causal, with a learned slope for each head."""

    def __init__(self, attend=flex_attention):
        super().__init__()
        self.qkv, self.slopes = nn.Linear(16, 96), nn.Parameter(torch.rand(2))
        self.attend = attend

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if self.attend is None:
            gaps = torch.arange(8) - torch.arange(8)[:, None]
            bias = (self.slopes[:, None, None] * gaps).masked_fill(gaps > 0, -torch.inf)
            return F.scaled_dot_product_attention(q, k, v, bias)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, x.device)
        return self.attend(q, k, v, lambda s, b, h, i, j: s + self.slopes[h] * (j - i), mask)


@torch.no_grad()
def test_flex_attention_is_checked_and_still_works():
    model, x = Attention(), torch.randn(2, 8, 16)
    reference = Reference(model, x, lambda model, x: model(x))
    reference.assert_outputs_match(model, model(x))
    model.slopes *= 1.001
    with pytest.raises(WrongResult):
        reference.assert_outputs_match(model, model(x))


def test_the_gradients_of_flex_attention_are_known_even_on_cpu():
    model, x = Attention(torch.compile(flex_attention)), torch.randn(2, 8, 16)
    reference = Reference(model, x, squares)
    model.attend = None
    reference.assert_matches(model, backward(model, x))
    model.slopes.grad *= 1.001
    with pytest.raises(WrongResult, match="slopes"):
        reference.assert_matches(model)
    # torch's own refusal must be back in place. 2.8 has none.
    if TORCH_RELEASE != "2.8":
        with pytest.raises(NotImplementedError, match="backward on CPU"):
            flex_attention(*torch.randn(3, 1, 1, 8, 16, requires_grad=True))


def test_the_compiler_never_learns_of_the_reference():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    activation = torch.compile(lambda y: y.sin() + y, backend=backend, fullgraph=True)

    def loss_fn(model, x):
        return activation(model(x)).square().mean()

    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, loss_fn)
    assert not graphs
    reference.assert_matches(model, backward(model, x, loss_fn))
    assert len(graphs) == 1


def test_a_global_cache_is_filled_in_the_models_own_precision():
    table = functools.cache(lambda: torch.ones(3, 3))
    Reference(make_mlp(), make_rows(), lambda model, x: (model(x) @ table()).sum())
    assert table().dtype == torch.float32


@torch.library.custom_op("parity_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32:
        raise RuntimeError("unsupported type")
    return x**3


cube.register_autograd(
    lambda context, gradient: 3 * context.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Activation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_activation(function):
    model = make_mlp()
    model.activation = Activation(function)
    return model


def only_float32(x):
    assert x.dtype == torch.float32
    return x**3


@pytest.mark.parametrize(
    ("function", "culprit"),
    [(cube, r"parity_tests\.cube\.default in activation"), (only_float32, "activation")],
    ids=["operator", "python"],
)
def test_truth_stands_in_for_a_model_that_float64_refuses(function, culprit):
    model, x = with_activation(function), make_rows()
    with pytest.raises(CannotCompare, match=f": {culprit} cannot run in float64 on CPU.*truth="):
        Reference(model, x, squares).assert_matches(model)

    truth = with_activation(lambda x: x**3)
    nn.init.zeros_(truth.up.weight)
    reference = Reference(model, x, squares, truth=truth)
    reference.assert_matches(model, backward(model, x))
    reference.assert_modules_match(model)
    assert not truth.up.weight.any() and truth.up.weight.grad is None
    model.up.bias.grad *= 1.001
    with pytest.raises(WrongResult, match=r"up\.bias"):
        reference.assert_matches(model)


@pytest.mark.parametrize(
    ("truth", "error", "expected"),
    [
        (make_mlp(hidden=7), CannotCompare, r"differ in up\.weight, up\.bias, down\.weight"),
        (make_mlp, CannotCompare, "truth= must be an nn.Module, not function"),
        (with_activation(cube), CannotCompare, "in the model given as truth="),
        (with_activation(lambda x: 1.01 * x**3), WrongResult, "or the model given as truth="),
    ],
    ids=["shapes", "type", "no_better", "another_function"],
)
def test_a_bad_truth_is_refused(truth, error, expected):
    model, x = with_activation(cube), make_rows()
    with pytest.raises(error, match=expected):
        Reference(model, x, squares, truth=truth).assert_matches(model, backward(model, x))


def test_a_branch_on_a_tensor():
    def loss_fn(model, x):
        y = torch.cond(x.sum() > 0, lambda x: model(x).sin(), lambda x: model(x).cos(), (x,))
        return y.sum()

    model, x = make_mlp(), make_rows().abs()
    Reference(model, x, loss_fn).assert_matches(
        model, backward(model, x, lambda m, x: m(x).sin().sum())
    )
