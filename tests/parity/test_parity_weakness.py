"""A check compares everything that it is given, or fails and says what it could not."""

from collections import UserDict, deque
from functools import partial

import numpy
import pytest
import torch
from parity_models import backward, make_mixture, make_mlp, make_rows, sgd, squares
from torch import nn
from torch.distributed.tensor import Shard

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import CannotCompare, NearTieWarning, Reference
from pytest_distparallel.parity.names import Inventory
from pytest_distparallel.parity.tolerance import Target, experts_in, gaps_in_size
from pytest_distparallel.parity.values import tensors_in
from pytest_distparallel.parity.weakness import AllowWeak, Weakness, Why

pytestmark = pytest.mark.filterwarnings("error::pytest_distparallel.parity.NearTieWarning")


def test_one_loose_tensor_among_tight_ones_is_named():
    model, x = make_mlp(), make_rows()
    model.gain = nn.Identity()
    model.gain.weight = nn.Parameter(torch.ones(40))
    big = 1e6 * torch.randn(40, generator=torch.Generator().manual_seed(0))

    def loss_fn(model, x):
        gain = model.gain.weight
        return squares(model, x) + ((gain - 1) * (big + 0.3) - (gain - 1) * big).sum()

    reference = Reference(model, x, loss_fn)
    with pytest.raises(CannotCompare, match=r"would pass: gain\.weight \(\d+%\)\.\nUse float32"):
        reference.assert_matches(model, backward(model, x, loss_fn))
    reference.assert_matches(model, allow_weak=["gain.*"])


def test_gradients_and_updates_that_are_all_zeros_are_named():
    model, x = make_mlp(), make_rows()
    nn.init.zeros_(model.down.weight)
    reference = Reference(model, x, squares)
    with pytest.raises(CannotCompare, match=r"all zeros .*: up\.\w+, up\.\w+\.\nGive random"):
        reference.assert_matches(model, backward(model, x))
    sgd(model).step()
    with pytest.raises(CannotCompare, match=r"No gradient moves .*: up\.\w+, up\."):
        reference.assert_weights_match(model, sgd)
    reference.assert_weights_match(model, sgd, allow_weak=["up.*"])


@pytest.mark.world(2)
def test_allow_weak_excuses_what_any_rank_names_and_never_a_mismatch(world):
    model, x = make_mlp(), make_rows()
    nn.init.zeros_(model.down.weight)
    check = partial(Reference(model, x, squares).assert_matches, model, replicated=True)
    backward(model, x)
    check(allow_weak=[["up.weight"], ["up.bias"]][world.rank])
    for too_little in "up.b*", ["up.bias", "up"], ["up.[bw]*", "up.bias"]:
        with pytest.raises(CannotCompare, match=r'pass allow_weak=\["up\.weight"\]\.$'):
            check(allow_weak=too_little)
    with pytest.raises(CannotCompare, match=r"^rank 1: allow_weak=True must be a list"):
        check(allow_weak=bool(world.rank) or [])
    model.up.weight.grad += 1
    with pytest.raises(WrongResult, match=r"up\.weight"):
        check(allow_weak=["*"])


def test_one_expert_can_be_allowed_alone():
    allowed = AllowWeak(("experts[3]", "other"), Inventory.of(nn.Identity()))
    found = [Weakness(n, Why.LOOSE, expert=e) for n in ("experts", "other") for e in (3, 4, None)]
    assert [weakness.label for weakness in allowed.refused(found)] == ["experts[4]", "experts"]


ZEROS = {
    "input": lambda model, x: squares(model, 0 * x),
    "dead": lambda model, x: model.down((model.up(x) - 100).relu()).square().mean(),
    "all": lambda model, x: 0 * squares(model, x),
}


@pytest.mark.parametrize("cause", ZEROS)
def test_a_gradient_that_is_zero_whatever_the_weights_has_not_cancelled(cause):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, ZEROS[cause])
    backward(model, x, ZEROS[cause])
    with pytest.raises(CannotCompare, match=r"all zeros .*up\.weight"):
        reference.assert_matches(model)


def test_a_gradient_that_cancels_exactly_passes():
    def ranking_loss(model, x):
        return (model(x[:4]) - model(x[4:])).sigmoid().mean()

    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, ranking_loss)
    backward(model, x, ranking_loss)
    assert not model.down.bias.grad.any()
    reference.assert_matches(model)


def test_a_frozen_model_needs_its_inputs_gradients():
    model, x = make_mlp().requires_grad_(False), make_rows().requires_grad_()
    reference = Reference(model, x, squares)
    with pytest.raises(CannotCompare, match=r"were not passed: batch\.\nPass batch="):
        reference.assert_matches(model, backward(model, x))
    reference.assert_matches(model, batch=x)


def test_outputs_with_no_elements_prove_nothing():
    model, x = make_mlp(), make_rows()[:0]
    with pytest.raises(CannotCompare, match="no elements: output"):
        Reference(model, x, lambda model, x: model(x)).assert_outputs_match(model, model(x))


def test_whole_numbers_that_rounding_decides_prove_nothing():
    def run(model, x):
        return (1e8 * model(x)).long()

    model, x = make_mlp(), make_rows()
    with pytest.raises(CannotCompare, match="own rounding"):
        Reference(model, x, run).assert_outputs_match(model, run(model, x) + 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_gradient_that_is_zero_by_symmetry_passes_and_is_still_checked(dtype):
    def loss_fn(model, x):
        return model(x).softmax(0).square().sum()

    model, x = make_mlp(dtype), make_rows(dtype)
    reference = Reference(model, x, loss_fn)
    reference.assert_matches(model, backward(model, x, loss_fn))
    model.down.bias.grad += 1e-5
    with pytest.raises(WrongResult, match=r"down\.bias"):
        reference.assert_matches(model)


def test_an_expert_with_few_tokens_is_judged_alone():
    model, x = make_mixture(torch.bfloat16, tokens=256)
    model.router.weight.data[7] *= 0.1
    reference = Reference(model, x, squares)
    backward(model, x)
    lightest = int(model.experts.grad.flatten(1).norm(dim=1).argmin())
    assert model.experts.grad[lightest].norm() < 0.1 * model.experts.grad.norm()
    model.experts.grad[lightest] *= 1.25
    with pytest.raises(WrongResult, match=rf"experts\[{lightest}\]"):
        reference.assert_matches(model)


MASKS = {"1e9": lambda _: -1e9, "1e4": lambda _: -1e4, "lowest": lambda y: torch.finfo(y.dtype).min}


@pytest.mark.parametrize("share", [0.02, 0.9])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1.001), (torch.bfloat16, 1.2)])
def test_huge_values_hide_nothing(dtype, fault, mask, share):
    class Masked(nn.Linear):
        factor = 1

        def forward(self, x):
            y = super().forward(x) * self.factor
            hidden = (torch.arange(y.numel()) * 0.618 % 1 < share).view(y.shape)
            return y.masked_fill(hidden, MASKS[mask](y))

    model, x = Masked(5, 40).to(dtype), make_rows(dtype)
    reference = Reference(model, x, lambda model, x: model(x))
    reference.assert_outputs_match(model, model(x))
    reference.assert_modules_match(model)
    model.factor = fault
    with pytest.raises(WrongResult, match=r"output is wrong .*x, among its values below"):
        reference.assert_outputs_match(model, model(x))
    with pytest.raises(WrongResult, match="diverges is the model itself"):
        reference.assert_modules_match(model)


def test_only_a_real_gap_parts_a_tensor():
    generator = torch.Generator().manual_seed(0)
    for size in [2, 3, 5, 9, 40, 1000] * 200:
        assert gaps_in_size(torch.randn(size, generator=generator).double()) == []
    values = torch.randn(1_000_000, generator=generator).double()
    values[[1, 2]] = torch.tensor([1e12, -1e5]).double()
    assert [int((values.abs() > cut).sum()) for cut in gaps_in_size(values)] == [1, 2]


@pytest.mark.parametrize("factor", [0, 2, -1])
@pytest.mark.parametrize(
    ("dtype", "weight"), [(torch.bfloat16, 1e-4), (torch.float16, 2**-12), (torch.float32, 2**-20)]
)
def test_a_fault_in_one_lightly_weighted_row_is_caught(dtype, weight, factor):
    torch.manual_seed(1)
    model, batch = nn.Linear(16, 8, bias=False).to(dtype), torch.randn(32, 16).to(dtype)

    def weighted(model, batch):
        return (model(batch).square() * batch.new_tensor([1] * 7 + [weight])).sum()

    reference = Reference(model, batch, weighted)
    weighted(model, batch).backward()
    reference.assert_matches(model)
    model.weight.grad[-1] *= factor
    with pytest.raises(AssertionError, match="among its values below"):
        reference.assert_matches(model)


@pytest.mark.parametrize(("small", "is_judged_alone"), [(24, False), (25, True), (90, True)])
def test_inexact_small_values_are_excused_only_if_they_are_few(small, is_judged_alone):
    truth = torch.linspace(1, 2, 100).double()
    truth[small:] = -1e9
    own = truth.float()
    own[:small] *= 1.01
    parts = Target(truth, own, torch.float32).parts
    assert [part.elements for part in parts[1:]] == [small] * is_judged_alone


def test_another_formula_for_attention_raises_no_false_alarm():
    """Where a softmax peaks, a row of the query's gradient is tiny, and comes of cancellation."""
    hidden = torch.ones(16, 16).triu(1).bool()
    torch.manual_seed(150)
    query, key, value = (2 * torch.randn(2, 4, 16, 16) for _ in range(3))
    model = nn.ParameterDict({"query": query})

    def spelled_out(model, batch):
        scores = (model.query @ batch[0].mT * 0.3).masked_fill(hidden, -torch.inf)
        return (scores.softmax(-1) @ batch[1]).square().sum()

    reference = Reference(model, (key, value), spelled_out)
    fused = nn.functional.scaled_dot_product_attention
    fused(model.query, key, value, is_causal=True, scale=0.3).square().sum().backward()
    reference.assert_matches(model)


class Cache:
    def __init__(self, keys):
        self.keys, self.kind, self.itself = keys, "dynamic", self


class Slotted:
    __slots__ = ("keys", "unset")

    def __init__(self, keys):
        self.keys = keys


class Batch(dict):
    def __init__(self, extra):
        self.extra = extra


CONTAINERS = {
    r"1\.extra": Batch,
    r"1\.keys": Cache,
    r"1\.keys\.0\.keys": lambda y: Slotted([Cache(y)]),
    r"1": lambda y: y.detach().numpy(),
    r"1\.0": lambda y: deque([y]),
    r"1\.total": lambda y: {"total": numpy.float32(y.sum().item())},
}


@pytest.mark.parametrize("path", CONTAINERS)
def test_values_are_found_wherever_they_are(path):
    def run(model, x, factor=1):
        return model(x), CONTAINERS[path](factor * model(x))

    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, run)
    reference.assert_outputs_match(model, run(model, x))
    with pytest.raises(WrongResult, match=rf"^output\.{path} is wrong .*exactly 2x"):
        reference.assert_outputs_match(model, run(model, x, 2))


def test_what_cannot_be_read_is_named():
    def run(model, x):
        return {"y": model(x), "text": "words", "later": iter([model(x)]), "none": None}

    model, x = make_mlp(), make_rows()
    check = partial(Reference(model, x, run).assert_outputs_match, model)
    with pytest.raises(CannotCompare, match=r"compared: output\.later \(list_iterator\)"):
        check(run(model, x))
    with pytest.raises(CannotCompare, match=r"compared: output\.later\."):
        check({"y": model(x), "text": "words"})
    check(run(model, x), allow_weak=["output.later"])


@pytest.mark.parametrize("wrap", [lambda value: {"keys": value}, Cache], ids=["dict", "object"])
@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("right", "wrong", "'wrong' instead of 'right'"),
        (4, 99, "99 instead of 4"),
        (True, False, "False instead of True"),
        (2**70, 2**70 + 1, "425 instead of 1180"),
        (Why.ZERO, Why.LOOSE, "LOOSE"),
        ({"a", "b"}, {"a"}, "{'a'} instead of {'a', 'b'}"),
        (numpy.array(["a"]), numpy.array(["b"]), r"\['b'\] instead"),
        ("right", None, "no rank holds it"),
        (None, "wrong", "not in the reference"),
        ("right", 0.5, "a tensor instead of 'right'"),
        (numpy.ones(3), numpy.ones(2), "wrong shape"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_text_and_whole_numbers_are_compared(wrap, right, wrong, expected):
    model, x = make_mlp(), make_rows()
    check = partial(
        Reference(model, x, lambda m, x: (m(x), wrap(right))).assert_outputs_match, model
    )
    check((model(x), wrap(right)))
    with pytest.raises(WrongResult, match=rf"^output\.1\.keys is wrong.*{expected}"):
        check((model(x), wrap(wrong)))
    check((model(x), wrap(wrong)), allow_weak=["*.keys"])


@pytest.mark.world(2)
def test_a_list_of_losses_may_be_empty_on_some_ranks_but_not_on_all(world):
    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, squares)
    losses = [backward(model, x)] * world.rank
    sgd(model).step()
    reference.assert_weights_match(model, sgd, losses=losses, replicated=True)
    for name, empty in ("losses", []), ("grad_norms", []), ("losses", [None]):
        with pytest.raises(CannotCompare, match="empty on every rank"):
            reference.assert_weights_match(model, sgd, **{name: empty}, replicated=True)


@pytest.mark.parametrize("open_values", ["logits", "zeros"])
def test_a_few_open_places_in_a_large_mask(open_values):
    def run(model, x, fault=0):
        logits = model(x)[0, :3].float() * (open_values == "logits") + fault
        return torch.full([32_000], -1e4).index_put([torch.tensor([5, 900, 901])], logits)

    model, x = make_mlp(), make_rows()
    reference = Reference(model, x, run)
    reference.assert_outputs_match(model, run(model, x))
    with pytest.raises(WrongResult, match="among its values below"):
        reference.assert_outputs_match(model, run(model, x, fault=1e-3))


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("mlp.w", (64, 16, 8), 64),
        ("mlp.lora", (8, 16, 4), 8),
        ("conv.weight", (64, 16, 3), 0),
        ("mlp.experts.w1", (8 * 32, 16), 8),
        ("mlp.experts.bias", (8, 16), 8),
        ("mlp.experts.3.up.weight", (32, 16), 0),
        ("mlp.shared_experts.up.weight", (32, 16), 0),
        ("mlp.router.weight", (8, 16), 0),
    ],
)
def test_stacks_of_experts_are_recognised(name, shape, expected):
    assert experts_in(name, shape, {2, 8}) == expected


def test_a_cache_with_no_counterpart_fails_unless_it_is_allowed():
    def run(model, x, heads=3):
        cache = Cache(model(x)[:, :heads])
        cache.length = heads
        return model(x), cache

    model, x = make_mlp(), make_rows()
    outputs = run(model, x, heads=1)
    outputs[1].extra = x
    reference = Reference(model, x, run)
    with pytest.raises(WrongResult, match=r"(?s)1\.extra.*1\.keys .*wrong shape.*or allow_weak="):
        reference.assert_outputs_match(model, outputs)
    reference.assert_outputs_match(model, outputs, allow_weak=["output.1.*"])


@pytest.mark.world(2)
def test_a_wildcard_declares_a_cache_and_leaves_its_settings_whole(world):
    def run(model, x):
        return UserDict(cache=Cache(model(x)), layers=2)

    model, x = make_mlp(), make_rows()
    shards = {"output.*": (world.group, [Shard(0)])}
    outputs = run(model, x.chunk(2)[world.rank])
    Reference(model, x, run).assert_outputs_match(model, outputs, shards=shards)


def test_objects_that_all_refer_to_one_another_are_opened_once():
    nodes = [Cache(torch.ones(1)) for _ in range(30)]
    for node in nodes:
        node.neighbours = list(nodes)
    assert len(list(tensors_in(nodes, ""))) == 30


def test_a_followed_near_tie_excuses_no_weakness():
    model, x = make_mixture(tied=True)
    model.spare = nn.Parameter(torch.ones(2))

    def loss_fn(model, x):
        return squares(model, x) + 0 * model.spare.sum()

    reference = Reference(model, x, loss_fn)
    model.lean = torch.eye(8)[2] * 5e-8
    with pytest.raises(CannotCompare, match="inconclusive for spare:"):
        reference.assert_matches(model, backward(model, x, loss_fn))
    with pytest.warns(NearTieWarning):
        reference.assert_matches(model, allow_weak=["spare"])
