"""What users hand to Reference. One process with no process group is enough for these."""

import random
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from parity_models import backward, make_mlp, make_rows, sgd, squares
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Reference


def assert_tells_right_from_wrong(model, batch, loss_fn=squares, fault=1.001, wrap=lambda m: m):
    """The model matches itself, and stops matching once one gradient is slightly off."""
    reference = Reference(model, batch, loss_fn)
    wrapped = wrap(model)
    loss = backward(wrapped, batch, loss_fn)
    reference.assert_matches(wrapped, loss)
    next(p for p in model.parameters() if p.grad is not None).grad.mul_(fault)
    with pytest.raises(WrongResult, match=r"1 of \d gradients are wrong"):
        reference.assert_matches(wrapped, loss)


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [
        (torch.float64, 1 + 1e-12),
        (torch.float32, 1 + 1e-5),
        (torch.float16, 1.02),
        (torch.bfloat16, 1.15),
    ],
    ids=str,
)
def test_the_tolerance_follows_the_precision(dtype, fault):
    def loss_fn(model, x):
        return model(x).square().mean()

    assert_tells_right_from_wrong(make_mlp(dtype), make_rows(dtype), loss_fn, fault)


Pair = namedtuple("Pair", "x labels")


@dataclass(frozen=True)
class Example:
    pair: Pair
    extras: dict


class Opaque:
    def __init__(self, weights):
        self.weights = weights


def test_batches_may_be_any_nest():
    extras = {"mask": [torch.arange(8) > 1], "name": "text", "more": (Opaque(torch.rand(8)), 0.5)}
    batch = Example(Pair(make_rows(), torch.arange(8) % 3), extras)

    def loss_fn(model, batch):
        losses = F.cross_entropy(model(batch.pair.x), batch.pair.labels, reduction="none")
        opaque, scale = batch.extras["more"]
        return scale * (losses * opaque.weights)[batch.extras["mask"][0]].sum()

    assert_tells_right_from_wrong(make_mlp(), batch, loss_fn)


def test_casts_and_constants_do_not_degrade_the_float64_run():
    outside, seen = torch.randn(3, 3), []

    def tail(y):
        y = y.float().softmax(-1, dtype=torch.float32) @ outside + torch.ones(3)
        seen.append(y.dtype)
        return y.square()

    def loss_fn(model, x):
        return checkpoint(tail, model(x), use_reentrant=False).mean()

    Reference(make_mlp(), make_rows(), loss_fn)
    # The forward pass and its recomputation, in each precision.
    assert seen == [torch.float32] * 2 + [torch.float64] * 2
    assert_tells_right_from_wrong(make_mlp(), make_rows(), loss_fn)


def test_reentrant_checkpointing():
    def loss_fn(model, x):
        return checkpoint(model.down, model.up(x), use_reentrant=True).square().mean()

    assert_tells_right_from_wrong(make_mlp(), make_rows(), loss_fn)


def test_autocast_inside_the_loss():
    def loss_fn(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return squares(model, x)

    assert_tells_right_from_wrong(make_mlp(), make_rows(), loss_fn, fault=1.15)


def test_autocast_around_the_reference():
    model, x = make_mlp(), make_rows()
    with torch.autocast("cpu", torch.bfloat16):
        reference = Reference(model, x, squares)
        loss = squares(model, x)
    loss.backward()
    reference.assert_matches(model, loss)
    reference.assert_grad_norm_matches(nn.utils.clip_grad_norm_(model.parameters(), 1.0))


def test_mixed_precision_that_was_not_declared_is_suggested():
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    with torch.autocast("cpu", torch.bfloat16):
        loss = squares(model, x)
    loss.backward()
    with pytest.raises(WrongResult, match="give Reference compute_dtype="):
        reference.assert_matches(model, loss)


class Framework(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def wrap_one_layer(model):
    model.down = checkpoint_wrapper(model.down)
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        wrap_one_layer,
        lambda m: Framework(Framework(m)),
        lambda m: torch.compile(m, backend="eager"),
    ],
    ids=["checkpoint", "framework", "compile"],
)
def test_names_are_matched_through_wrappers(wrap):
    assert_tells_right_from_wrong(make_mlp(), make_rows(), wrap=wrap)


def test_a_compiled_model_may_be_the_reference():
    assert_tells_right_from_wrong(torch.compile(make_mlp(), backend="eager"), make_rows())


def test_tensors_written_in_place():
    scratch = torch.zeros(8, 5)

    def loss_fn(model, x):
        scratch[2:].copy_(x[2:])
        total = torch.tensor(0.5)
        total += squares(model, scratch * 1)
        return total

    assert_tells_right_from_wrong(make_mlp(), make_rows(), loss_fn)


def test_a_layer_may_be_called_output():
    model = nn.Sequential()
    model.output = nn.Linear(5, 3)
    assert_tells_right_from_wrong(model, make_rows())


def test_sparse_gradients():
    assert_tells_right_from_wrong(nn.Embedding(9, 4, sparse=True), torch.tensor([1, 1, 4]))


def test_complex_parameters():
    model = nn.Linear(5, 3, dtype=torch.complex64)
    assert_tells_right_from_wrong(
        model, torch.randn(4, 5, dtype=torch.complex64), lambda m, x: m(x).abs().mean()
    )


def test_recurrent_and_convolutional_layers():
    model = nn.ModuleList([nn.Conv1d(5, 4, 3), nn.LSTM(4, 3, batch_first=True)])

    def loss_fn(model, x):
        return model[1](model[0](x).transpose(1, 2))[0].square().mean()

    assert_tells_right_from_wrong(model, torch.randn(2, 5, 7), loss_fn)


def test_main_grad_is_read_instead_of_grad():
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x)
    model.up.weight.main_grad, model.up.weight.grad = model.up.weight.grad, None
    reference.assert_matches(model)


@pytest.mark.parametrize("kind", ["frozen", "unused"])
def test_a_parameter_without_a_gradient_must_stay_so(kind):
    model, x = make_mlp(), make_rows()
    model.spare = nn.Identity()
    model.spare.weight = nn.Parameter(torch.ones(2), requires_grad=kind == "unused")
    reference = Reference(model, x, squares)
    backward(model, x)
    reference.assert_matches(model)
    model.spare.weight.grad = torch.zeros(2)
    reference.assert_matches(model)
    model.spare.weight.grad[0] = 1e-9
    with pytest.raises(WrongResult, match=f"spare.weight .*has a gradient, but is {kind}"):
        reference.assert_matches(model)


def test_the_arguments_and_the_random_streams_are_left_alone():
    model, x = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4)), make_rows()

    def loss_fn(model, x):
        torch.rand(()), random.random()  # drawn and unused, as by a layer drop of 0
        return model(x.mul_(2)).pow(3).mean()

    before = torch.get_rng_state(), random.getstate()
    reference = Reference(model, x, loss_fn)

    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert torch.equal(x, make_rows())
    assert model[0].weight.grad is None and model[1].num_batches_tracked == 0
    reference.assert_matches(model, backward(model, x, loss_fn))


def test_running_statistics_are_checked_after_steps():
    model, x = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), make_rows()
    reference = Reference(model, x, squares)
    backward(model, x)
    sgd(model).step()
    reference.assert_weights_match(model, sgd)
    model[1].running_mean.zero_()
    with pytest.raises(WrongResult, match=r"^1\.running_mean is wrong on rank 0 \(never updated"):
        reference.assert_weights_match(model, sgd)


def test_batch_norm_on_split_batches_is_explained():
    model, x = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), make_rows()
    reference = Reference(model, x, squares)
    for half in x.chunk(2):
        (squares(model, half) / 2).backward()
    with pytest.raises(WrongResult, match="BatchNorm is in training mode"):
        reference.assert_matches(model)


def test_outputs_under_inference_mode():
    def generate(model, x):
        logits = model(x).masked_fill(torch.arange(3) == 0, -torch.inf)
        return {"logits": logits, "tokens": logits.argmax(-1), "steps": 3}

    with torch.inference_mode():
        model, x = make_mlp(), make_rows()
        reference = Reference(model, x, generate)
        outputs = generate(model, x)
        reference.assert_outputs_match(model, outputs)
        outputs["tokens"][5] = 0
        with pytest.raises(WrongResult, match=r"output\.tokens .*1 of 8 differ, first at \(5,\)"):
            reference.assert_outputs_match(model, outputs)
        with pytest.raises(WrongResult, match=r"output\.steps .*no rank holds it"):
            reference.assert_outputs_match(model, {"logits": outputs["logits"]})


def test_a_scalar_that_rounds_luckily_raises_no_alarm():
    """Its own error is sometimes near zero, so the noise must come from more than one run."""

    def total(model, x):
        # Not the layer's own matmul: BLAS picks its order of summing by CPU and thread count.
        return (x * model.weight).sum()

    torch.manual_seed(0)
    model = nn.Linear(1, 1, bias=False)
    for seed in range(60):
        x = torch.randn(300, 1, generator=torch.Generator().manual_seed(seed))
        x -= x.mean() - 1e-4
        reference = Reference(model, x, total)
        model.zero_grad()
        loss = sum(backward(model, part, total) for part in x.flip(0).chunk(3))
        reference.assert_matches(model, loss)


def test_a_patch_that_reaches_the_reference_does_not_excuse_itself(monkeypatch):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.sigmoid())
    backward(model, x)
    with pytest.raises(WrongResult, match="4 of 4 gradients"):
        reference.assert_matches(model)
    with pytest.raises(CannotCompare, match="no longer computes what it did"):
        reference.assert_weights_match(model, sgd)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_broken_kernel_does_not_excuse_itself(monkeypatch, dtype):
    fault = 1.01 if dtype == torch.float32 else 1.5
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.tanh() * (fault ** (x.dtype == dtype)))
    model, x = make_mlp(dtype), make_rows(dtype)
    reference = Reference(model, x, squares)
    with pytest.raises(WrongResult, match=r"unsharded model is itself wrong on cpu.*a kernel"):
        reference.assert_matches(model, backward(model, x))


def test_a_model_that_magnifies_rounding_is_not_called_broken():
    def loss_fn(model, x):
        return ((model(x) + 3e4) - 3e4).square().mean()

    assert_tells_right_from_wrong(make_mlp(), make_rows(), loss_fn, fault=1.1)


def test_a_check_too_loose_to_fail_says_so():
    model, x = make_mlp(torch.bfloat16), make_rows(torch.bfloat16)
    reference = Reference(model, x, squares)
    with pytest.raises(CannotCompare, match="Rounding is so large"):
        reference.assert_weights_match(model, lambda m: torch.optim.SGD(m.parameters(), lr=1e-4))


def test_the_model_must_be_deterministic():
    model = nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.5))
    with pytest.raises(CannotCompare, match=r"random numbers \(dropout in 1\).*model\.eval"):
        Reference(model, make_rows(), squares).assert_matches(model)
    assert_tells_right_from_wrong(model.eval(), make_rows())


def test_a_softmax_over_a_real_vocabulary_is_not_called_broken():
    """In float32, its sum drops thousands of small terms beside one large one."""
    model, targets = nn.Linear(8, 150_000), torch.arange(4)
    with torch.no_grad():
        model.weight.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
        model.bias.zero_()[7] = 17
    x = 0.1 * make_rows(rows=8).T[:4]

    assert_tells_right_from_wrong(model, x, lambda m, x: F.cross_entropy(m(x), targets), 1.01)
