"""Discrete choices never loosen a check, and a near-tie broken the other way is no failure."""

import warnings

import pytest
import torch
from parity_models import backward, make_mixture, sgd, squares
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, NearTieWarning, Reference
from pytest_distparallel.parity.unsharded import baseline
from pytest_distparallel.parity.unsharded.choices import Choice, flipped, near_ties

pytestmark = pytest.mark.filterwarnings("error::pytest_distparallel.parity.NearTieWarning")
FAULTS = {torch.float32: 1.01, torch.bfloat16: 1.25}


def gathered(scores, chosen):
    return scores.gather(1, chosen), chosen


def masked(scores, mask):
    return scores * mask, torch.arange(8).expand(scores.shape)


ROUTERS = {
    "topk": lambda s: s.topk(2),
    "unsorted": lambda s: s.topk(2, sorted=False),
    "smallest": lambda s: gathered(s, (-s).T.topk(2, 0, largest=False).indices.T),
    "sort": lambda s: [part[:, :2] for part in s.sort(descending=True)],
    "argsort": lambda s: gathered(s, s.argsort(dim=1, stable=True)[:, -2:]),
    "argmax": lambda s: gathered(s, s.argmax(1)[:, None]),
    "max": lambda s: s.max(1, keepdim=True),
    "kth": lambda s: masked(s, s >= s.kthvalue(7, keepdim=True).values),
    "equal": lambda s: masked(s, s == s.amax(1, keepdim=True)),
}


def lean(model, dtype=torch.float32):
    """Expert 2 now wins its ties with expert 1, and nothing else changes by more than rounding."""
    model.lean = torch.eye(8, dtype=dtype)[2] * torch.finfo(dtype).eps * 0.4


@pytest.mark.parametrize("dtype", FAULTS, ids=str)
@pytest.mark.parametrize("router", ROUTERS)
def test_ties_do_not_hide_a_fault_in_one_expert(router, dtype):
    for seed in range(3):
        model, x = make_mixture(dtype, seed=seed, tied=True, route=ROUTERS[router])
        reference = Reference(model, x, squares)
        reference.assert_matches(model, backward(model, x))
        model.experts.grad[1] *= FAULTS[dtype]
        with pytest.raises(WrongResult, match=r"gradient is experts\[1\] on rank 0 \(1\.\d+x"):
            reference.assert_matches(model)


def test_neighbouring_experts_are_named_as_a_range():
    model, x = make_mixture()
    reference = Reference(model, x, squares)
    loss = backward(model, x)
    model.experts.grad[1:3] *= 2
    with pytest.raises(WrongResult, match=r"gradient is experts\[1-2\] on"):
        reference.assert_matches(model, loss)


@pytest.mark.parametrize("router", ROUTERS)
def test_ties_broken_the_other_way_are_reported_and_the_check_stays_tight(router):
    model, x = make_mixture(tied=True, route=ROUTERS[router])
    reference = Reference(model, x, squares)
    lean(model)
    loss = backward(model, x)

    with pytest.warns(NearTieWarning, match=r"broke \d+ near-ties? \(\w+ in the model itself"):
        reference.assert_matches(model, loss)
    model.experts.grad[2, 0] *= 1.01
    with pytest.raises(WrongResult, match=r"gradient is experts\[2\] on(?s:.*)1 of 4 gradients"):
        reference.assert_matches(model, loss)


def test_a_choice_that_is_no_near_tie_is_a_fault():
    model, x = make_mixture(tied=True)
    reference = Reference(model, x, squares)
    model.route = lambda s: gathered(s, (s + 0.02 * torch.eye(8)[5]).topk(2).indices)
    with pytest.raises(WrongResult):
        reference.assert_matches(model, backward(model, x))


def test_a_recomputed_choice_is_flipped_with_the_first():
    def loss_fn(model, x):
        return checkpoint(model, x, use_reentrant=False).square().mean()

    model, x = make_mixture(tied=True)
    reference = Reference(model, x, loss_fn)
    lean(model)
    with pytest.warns(NearTieWarning, match="breaks them likewise") as caught:
        reference.assert_matches(model, backward(model, x, loss_fn))
    assert caught[0].filename == __file__


def test_every_kind_of_check_knows_a_flip():
    model, x = make_mixture(tied=True)
    reference = Reference(model, x, squares)
    lean(model)
    with pytest.warns(NearTieWarning):
        reference.assert_modules_match(model)
    loss = backward(model, x)
    with pytest.raises(CannotCompare, match="could not be followed"):
        reference.assert_outputs_match(model, loss)
    with pytest.raises(CannotCompare, match="could not be followed"):
        reference.assert_grad_norm_matches(nn.utils.clip_grad_norm_(model.parameters(), 1e9))
    sgd(model).step()
    with pytest.warns(NearTieWarning, match="breaks them likewise"):
        reference.assert_weights_match(model, sgd)


def test_tokens_may_differ_only_where_their_logits_tie():
    model, x = make_mixture(tied=True)

    def tokens(model, x):
        return (model.router(model.embed(x)).softmax(-1) + model.lean).argmax(-1)

    reference = Reference(model, x, tokens)
    lean(model)
    ours = tokens(model, x)
    with pytest.warns(NearTieWarning, match="argmax"):
        reference.assert_outputs_match(model, ours)
    ours[(ours == 5).nonzero()[0]] = 6
    with pytest.raises(WrongResult, match="1 of 64 differ"):
        reference.assert_outputs_match(model, ours)


def test_too_many_ties_to_follow_are_inconclusive_and_fixed_routes_make_it_tight(monkeypatch):
    monkeypatch.setattr(baseline, "MOST_TRIALS", 4)
    model, x = make_mixture(tokens=256, tied=True)
    routes = model.router(model.embed(x).tanh()).topk(2).indices

    def with_routes(model, batch):
        model.route = lambda scores: gathered(scores, batch[1])
        return squares(model, batch[0])

    free, fixed = Reference(model, x, squares), Reference(model, (x, routes), with_routes)
    lean(model)
    backward(model, x)
    with pytest.raises(CannotCompare, match="could not be followed: experts, "):
        free.assert_matches(model)
    free.assert_matches(model, allow_weak=["experts", "router.*", "embed.*"])
    model.experts.grad[5] *= 2
    with pytest.raises(WrongResult):
        free.assert_matches(model, allow_weak=["*"])

    model.zero_grad()
    fixed.assert_matches(model, backward(model, (x, routes), with_routes))
    model.experts.grad[2] *= 1.001
    with pytest.raises(WrongResult, match=r"experts\[2\]"):
        fixed.assert_matches(model)


def test_a_broken_kernels_choices_are_not_copied_into_the_truth():
    model, x = make_mixture()
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")

        def topk(scores, k, *_):
            skipped = int(scores.dtype == torch.float32)
            return tuple(t[:, skipped:][:, :k].clone() for t in scores.sort(descending=True))

        library.impl("topk", topk, "CPU")
        reference, loss = Reference(model, x, squares), backward(model, x)
    with pytest.raises(WrongResult, match="itself wrong"):
        reference.assert_matches(model, loss)


def test_a_patch_that_reaches_the_reference_is_not_taken_for_a_flip(monkeypatch):
    model, x = make_mixture(tied=True)
    reference = Reference(model, x, squares)
    monkeypatch.setattr(torch.Tensor, "tanh", torch.Tensor.sin)
    with warnings.catch_warnings(), pytest.raises(WrongResult):
        warnings.simplefilter("ignore")
        reference.assert_matches(model, backward(model, x))


def test_near_ties_are_the_close_pairs_with_a_picked_member():
    scores = torch.tensor([[0.9, 0.5, 0.49, 0.1, 0.1], [0.2, 0.8, 0.795, 0.0, 0.5]]).double()
    margin = torch.tensor([0.02, 0.02]).double()
    key = ("topk", (2, 5), 0)
    choices = {key: Choice("router", scores, torch.tensor([[0, 1], [1, 2]]), margin)}

    ties = near_ties(choices)

    found = [(tie.row, set(tie.options), tie.places, round(tie.width, 2)) for tie in ties]
    assert found == [(0, {1, 2}, (-1, 1), 0.5), (1, {1, 2}, (0, 1), 0.25)]
    assert flipped(choices, ties)[key].picked.tolist() == [[0, 2], [2, 1]]
    assert choices[key].picked.tolist() == [[0, 1], [1, 2]]
