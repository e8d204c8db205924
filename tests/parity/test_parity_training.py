"""Training loops of the user's own, and runs that were resumed badly."""

import pytest
import torch
from parity_models import backward, fsdp, make_mlp, make_rows, sgd, squares

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, Reference

BATCHES = [make_rows(seed=seed) for seed in range(6)]


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


class Trainer:
    """Two optimizers, a schedule, two microbatches a batch and two batches a step."""

    def __init__(self, model, decay=0.7, every=2):
        self.model, self.every, self.count = model, every, 0
        momentum = torch.optim.SGD(model.up.parameters(), lr=0.2, momentum=0.9)
        self.optimizers = [momentum, adam(model.down)]
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(momentum, decay)

    def __call__(self, batch):
        losses = [squares(self.model, part) / 2 for part in batch.chunk(2)]
        sum(losses).backward()
        self.count += 1
        if self.count % self.every == 0:
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.schedule.step()
        return sum(losses).item()


@pytest.mark.world(2)
@pytest.mark.parametrize("compute_dtype", [None, torch.bfloat16], ids=str)
def test_two_optimizers_a_schedule_and_accumulation(world, compute_dtype):
    def check(**options):
        model = make_mlp()
        reference = Reference(model, BATCHES[0], squares, compute_dtype=compute_dtype)
        train = Trainer(fsdp(model, world.mesh(dp=-1), compute_dtype), **options)
        for batch in BATCHES:
            train(batch.chunk(2)[world.rank])
        reference.assert_weights_match(model, step=Trainer, batches=BATCHES)

    check()
    for fault in {"decay": 1.0}, {"every": 1}:
        with pytest.raises(WrongResult):
            check(**fault)


def by_hand(model):
    def train(batch):
        model.zero_grad()
        squares(model, batch).backward()
        for parameter in model.parameters():
            parameter.data -= 0.5 * parameter.grad

    return train


def test_a_step_with_no_optimizer_is_held_as_tightly():
    model = make_mlp()
    reference = Reference(model, BATCHES[0], squares)
    for _ in range(2):
        by_hand(model)(BATCHES[0])
    reference.assert_weights_match(model, step=by_hand, steps=2)
    model.up.weight.data *= 1.0001
    with pytest.raises(WrongResult, match=r"^up\.weight"):
        reference.assert_weights_match(model, step=by_hand, steps=2)


def test_losses_of_an_own_step_show_where_it_parted():
    model = make_mlp()
    reference = Reference(model, BATCHES[0], squares)
    train = Trainer(model)
    losses = list(map(train, BATCHES))
    reference.assert_weights_match(model, step=Trainer, batches=BATCHES, losses=losses)
    losses[3] *= 1.001
    with pytest.raises(WrongResult, match=r"^loss at step 4 is wrong"):
        reference.assert_weights_match(model, step=Trainer, batches=BATCHES, losses=losses)


@pytest.mark.parametrize(
    ("steps", "resumed_after"),
    [(2, 1), (4, 2), *(pytest.param(30, after, marks=pytest.mark.slow) for after in (1, 17, 29))],
)
def test_a_resume_that_lost_its_optimizer_state_is_told_so(steps, resumed_after):
    model, batches = make_mlp(), [make_rows(seed=seed) for seed in range(steps)]
    reference = Reference(model, batches[0], squares)
    for part in batches[:resumed_after], batches[resumed_after:]:
        optimizer = adam(model)
        for batch in part:
            optimizer.zero_grad()
            squares(model, batch).backward()
            optimizer.step()
    with pytest.raises(WrongResult, match=f"lost its optimizer state after step {resumed_after},"):
        reference.assert_weights_match(model, adam, batches=batches)


@pytest.mark.parametrize("lost", ["state", "state and its schedule", None])
def test_an_own_step_is_told_what_it_lost(lost):
    model = make_mlp()
    reference = Reference(model, BATCHES[0], squares)
    train = Trainer(model)
    for batch in BATCHES[:4]:
        train(batch)
    if lost == "state":
        for optimizer in train.optimizers:
            optimizer.state.clear()
    elif lost:
        train = Trainer(model)
    for batch in BATCHES[4:] if lost else BATCHES[:2]:
        train(batch)

    with pytest.raises(WrongResult) as caught:
        reference.assert_weights_match(model, step=Trainer, batches=BATCHES)
    expected = f"lost its optimizer {lost} after step 4" if lost else "lost its"
    assert (expected in str(caught.value)) == bool(lost)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (lambda m: {}, "or pass step="),
        (lambda m: {"step": 3}, "the number of steps is steps="),
        (lambda m: {"step": Trainer, "optimizer": sgd}, "leave out optimizer="),
        (lambda m: {"step": Trainer, "max_norm": 1.0}, "leave out max_norm="),
        (lambda m: {"step": sgd}, r"step\(model\) returned SGD"),
        (lambda m: {"step": Trainer, "grad_norms": [1.0]}, r"to return \(loss, norm\)"),
        (lambda m: {"step": by_hand, "losses": [1.0]}, "to return its loss"),
        (
            lambda m: {"step": lambda _: lambda batch: sgd(m).step()},
            "from outside the model",
        ),
        (lambda m: {"step": lambda _: by_hand(m)}, "used the original model"),
    ],
)
def test_misuse_is_refused_and_leaves_the_model_alone(arguments, expected):
    model = make_mlp()
    with pytest.raises(CannotCompare, match=expected):
        Reference(model, BATCHES[0], squares).assert_weights_match(model, **arguments(model))
    torch.testing.assert_close(model.state_dict(), make_mlp().state_dict(), rtol=0, atol=0)


def with_scaler(model):
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", 4.0, growth_interval=2)

    def train(batch):
        optimizer.zero_grad()
        scaler.scale(squares(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    return train


def with_closure(model):
    def closure(batch):
        model.zero_grad()
        return backward(model, batch)

    optimizer = sgd(model)
    return lambda batch: optimizer.step(lambda: closure(batch))


def with_master_weights(model):
    masters = [torch.nn.Parameter(p.detach().clone()) for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.5)

    def train(batch):
        loss = squares(model, batch)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master.data)
        return loss

    return train


@pytest.mark.parametrize(
    ("step", "compute_dtype"),
    [(with_scaler, None), (with_closure, torch.bfloat16), (with_master_weights, None)],
)
def test_other_loops(step, compute_dtype):
    model = make_mlp()
    reference = Reference(model, BATCHES[0], squares, compute_dtype=compute_dtype)
    losses = list(map(step(model), BATCHES))
    reference.assert_weights_match(model, step=step, batches=BATCHES, losses=losses)
    with pytest.raises(WrongResult):
        reference.assert_weights_match(model, step=step, batches=BATCHES[:3])
