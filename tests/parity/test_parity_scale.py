"""A training check sees the scale of the gradients, whatever the optimizer, or it fails."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from parity_models import fsdp, make_mlp, make_rows, sgd, squares
from torch import nn

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Reference

BATCHES = [make_rows(seed=seed) for seed in range(3)]


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.1, eps=1e-12)


class Logged(torch.optim.RMSprop):
    """A copy of it lacks `log`, and its step runs the hooks twice."""

    def __init__(self, model):
        super().__init__(model.parameters(), 0.01, eps=1e-12)
        self.log = []

    def step(self):
        self.log.append(super().step())


def train(model, optimizer, factor=1, only="", max_norm=None, batches=BATCHES):
    norms = []
    for batch in batches:
        optimizer.zero_grad()
        squares(model, batch).backward()
        for name, parameter in model.named_parameters():
            parameter.grad *= factor if name.startswith(only) else 1
        if max_norm:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm))
        optimizer.step()
    return norms


def prepared():
    model = make_mlp()
    check = Reference(model, BATCHES[0], squares).assert_weights_match
    return model, partial(check, model, batches=BATCHES)


@pytest.mark.parametrize("make", [adam, Logged])
@pytest.mark.parametrize("left", ["state", "gradients"])
@pytest.mark.parametrize(("factor", "only"), [(1, ""), (2, ""), (1.02, "down.bias")])
def test_what_training_left_shows_the_factor(make, left, factor, only):
    model, check = prepared()
    train(model, optimizer := make(model), factor, only)
    if left == "state":
        optimizer.zero_grad(set_to_none=False)
    else:
        del optimizer
    if factor == 1:
        check(make)
        return
    what = "gradient" if left == "gradients" else "exp_avg|square_avg"
    with pytest.raises(WrongResult, match=rf"^down\.bias \(({what})\) is wrong .*\dx"):
        check(make)


@pytest.mark.parametrize("make", [adam, Logged])
def test_with_nothing_left_it_is_inconclusive(make):
    model, check = prepared()
    train(model, make(model))
    model.zero_grad()
    with pytest.raises(CannotCompare, match=r"optimizer cancels the scale.*\nUse SGD"):
        check(make)
    check(make, allow_weak=["up.*", "down.*"])


def test_the_latest_optimizer_counts_and_a_later_backward_pass_does_no_harm():
    model, check = prepared()
    train(model, first := adam(model), batches=BATCHES[:1])
    (second := adam(model)).load_state_dict(deepcopy(first.state_dict()))
    train(model, second, batches=BATCHES[1:])
    squares(model, BATCHES[0]).backward()
    check(adam)


def test_a_weight_that_sgd_moves_does_not_vouch_for_one_that_adam_moves():
    def step(model):
        optimizers = sgd(model.up), adam(model.down)

        def one_batch(batch):
            squares(model, batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        return one_batch

    model, check = prepared()
    list(map(step(model), BATCHES))
    with pytest.raises(CannotCompare, match=r'allow_weak=\["down.bias", "down.weight"\]'):
        check(step=step)


def test_a_step_by_hand_that_takes_signs():
    def step(model, factor=1):
        def one_batch(batch):
            model.zero_grad()
            (factor * squares(model, batch)).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad.sign()

        return one_batch

    model, check = prepared()
    list(map(step(model, 2), BATCHES))
    with pytest.raises(WrongResult, match=r"\(gradient\) is wrong .*exactly 2x"):
        check(step=step)


@pytest.mark.parametrize("make", [sgd, adam])
def test_clipping_at_every_step_needs_the_norms(make):
    model, check = prepared()
    optimizer = make(model)
    norms = train(model, optimizer, max_norm=0.01)
    with pytest.raises(CannotCompare, match=r"Clipping cancels .*\nPass grad_norms="):
        check(make, max_norm=0.01)
    check(make, max_norm=0.01, grad_norms=norms)


def test_a_limit_that_is_never_reached_hides_nothing():
    model, check = prepared()
    train(model, sgd(model), max_norm=1e6)
    check(sgd, max_norm=1e6)


def test_the_norms_can_stand_in_for_adams_state():
    model, check = prepared()
    norms = train(model, adam(model), max_norm=1e6)
    model.zero_grad()
    check(adam, grad_norms=norms)


def test_decay_is_not_taken_for_training():
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)

    model = make_mlp()
    nn.init.zeros_(model.down.weight)
    reference = Reference(model, BATCHES[0], squares)
    train(model, optimizer := adamw(model), batches=BATCHES[:1])
    with pytest.raises(CannotCompare, match=r"No gradient moves .*: up\.bias, up\.weight\."):
        reference.assert_weights_match(model, adamw)
    train(model, optimizer, batches=BATCHES[:1])
    reference.assert_weights_match(model, adamw, steps=2)


@pytest.mark.world(2)
def test_a_sum_for_an_average_under_fsdp2(world):
    def check(divisor):
        model, check = prepared()
        fsdp(model, world.mesh(dp=-1)).set_gradient_divide_factor(divisor)
        optimizer = adam(model)
        train(model, optimizer, batches=[batch.chunk(2)[world.rank] for batch in BATCHES])
        optimizer.zero_grad()
        check(adam)

    check(2.0)
    with pytest.raises(WrongResult, match=r"\(exp_avg\) is wrong on ranks 0, 1 \(exactly 2x"):
        check(1.0)


@pytest.mark.parametrize("make", [sgd, adam])
def test_a_step_that_clips_one_layer_must_return_its_norm(make):
    def step(model, factor=1):
        optimizer = make(model)

        def one_batch(batch):
            optimizer.zero_grad()
            (loss := squares(model, batch)).backward()
            for parameter in model.up.parameters():
                parameter.grad *= factor
            norm = nn.utils.clip_grad_norm_(model.up.parameters(), 0.01)
            optimizer.step()
            return loss, norm

        return one_batch

    for factor in 1, 2:
        model, check = prepared()
        _, norms = zip(*map(step(model, factor), BATCHES), strict=True)
        if factor == 1:
            with pytest.raises(CannotCompare, match=r"Clipping .*: up\.bias, up\.weight\.\n"):
                check(step=step)
            check(step=step, grad_norms=norms)
    with pytest.raises(WrongResult, match=r"^gradient norm at step 1 .*exactly 2x"):
        check(step=step, grad_norms=norms)


@pytest.mark.parametrize("kind", [torch.optim.Rprop, torch.optim.Adafactor, torch.optim.NAdam])
def test_other_optimizers_state(kind):
    def make(model):
        return kind(model.parameters(), lr=0.05)

    model, check = prepared()
    train(model, optimizer := make(model))
    optimizer.zero_grad()
    copy = make(model)
    copy.load_state_dict(deepcopy(optimizer.state_dict()))
    check(make)
    model, check = prepared()
    train(model, optimizer := make(model), factor=2)
    optimizer.zero_grad()
    with pytest.raises(WrongResult):
        check(make)


def test_a_fused_bias_is_judged_without_the_keys_third():
    def loss_fn(model, x):
        return model(x).sin().sum()

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 1e-3)

    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0), torch.randn(4, 8, 16)
    reference, optimizer = Reference(model, x, loss_fn), adamw(model)
    loss_fn(model, x).backward()
    optimizer.step()
    reference.assert_weights_match(model, adamw)
    model.self_attn.in_proj_bias.data[:16] *= 1.05
    with pytest.raises(WrongResult, match=r"^self_attn\.in_proj_bias is wrong"):
        reference.assert_weights_match(model, adamw)


@pytest.mark.parametrize("kind", ["by hand", "master weights"])
def test_clipping_one_layer_is_seen_with_no_optimizer_on_the_model(kind):
    def step(model, factor=1):
        own = list(model.parameters())
        masters = [nn.Parameter(parameter.detach().clone()) for parameter in own]
        optimizer = torch.optim.SGD(masters, 0.5)

        def one_batch(batch):
            model.zero_grad()
            squares(model, batch).backward()
            for parameter in model.up.parameters():
                parameter.grad *= factor
            nn.utils.clip_grad_norm_(model.up.parameters(), 0.05)
            for master, parameter in zip(masters, own, strict=True):
                master.grad = parameter.grad
            if kind == "master weights":
                optimizer.step()
            for master, parameter in zip(masters, own, strict=True):
                by_hand = parameter.data - 0.5 * parameter.grad
                parameter.data.copy_(by_hand if kind == "by hand" else master.data)

        return one_batch

    model, check = prepared()
    list(map(step(model), BATCHES))
    with pytest.raises(CannotCompare, match=r"Clipping .*: up\.bias, up\.weight\.\n"):
        check(step=step)
    model, check = prepared()
    list(map(step(model, 2), BATCHES))
    # The 1e-6 that clipping adds to the norm can give the factor away.
    with pytest.raises((CannotCompare, WrongResult), match=r"up\.bias"):
        check(step=step)
