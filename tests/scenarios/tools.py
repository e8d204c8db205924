"""The tools of `World`, on four ranks of any device. Every test passes."""

import itertools
import math
import random
import re
import threading
from collections import OrderedDict, namedtuple
from collections.abc import ItemsView
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch._dynamo  # Or each of the many new ranks would.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference

pytestmark = pytest.mark.world(4)

Pair = namedtuple("Pair", "left right")


@dataclass
class Batch:
    tokens: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class WithExtraState(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value


def ordered(names):
    return nn.ParameterDict([(name, nn.Parameter(torch.ones(1))) for name in names])


def keeping(value):
    module = nn.Identity()
    module.kept = value
    return module


def layers(names):
    return nn.Sequential(OrderedDict((name, getattr(nn, name)()) for name in names))


def mlp(world):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(world.device)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def loss_fn(model, batch):
    return model(batch).square().mean()


def train(model, optimizer, batch):
    loss_fn(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def shard(model, world):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, world.mesh(tp=-1), plan)


def state_of(model, optimizer):
    names = "model_state_dict", "optim_state_dict"
    return dict(zip(names, get_state_dict(model, optimizer), strict=True))


def differs(world, value):
    with pytest.raises(WrongResult) as caught:
        world.assert_same(value)
    return str(caught.value)


def test_equal_values_of_every_kind(world):
    model, x = mlp(world), torch.arange(12.0, device=world.device).view(3, 4)
    train(model, optimizer := adam(model), torch.ones(2, 8, device=world.device))
    zero = -0.0 if world.rank else 0.0
    cycle = [1]
    cycle.append(cycle)
    world.assert_same(
        [
            (model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2), model.parameters()),
            x.t() if world.rank else x.t().contiguous(),
            [x.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.int64, torch.complex64)],
            (x[:0], x[0, 0], x.cpu().to_sparse(), torch.tensor([math.nan, zero]), math.nan, zero),
            dict(sorted({"a": 1, "b": None}.items(), reverse=bool(world.rank))),
            (
                keeping(world.rank),
                keeping([x]),
                OrderedDict(a=1, b=2) if world.rank else {"b": 2, "a": 1},
            ),
            ({"x", "y", 3}, b"bytes", numpy.eye(2), numpy.float32(2), torch.float16, cycle),
            (Slotted(1), random.Random(0), WithExtraState([1]), lambda: x, [1].append),
            (Batch(x), Pair(1, "2"), SimpleNamespace(act=torch.relu), torch.default_generator),
        ]
    )


def test_one_element_is_named_with_its_ranks(world):
    model = mlp(world)
    with torch.no_grad():
        model[2].weight.fill_(1)
        model[2].weight[3, 5] += (world.rank == 2) / 2**23
        model[2].bias += world.rank
    assert differs(world, {"model": model}).splitlines() == [
        "value['model'].2.weight differs between ranks 0, 1, 3 and rank 2, "
        "first at [3, 5] (1 of 64 elements)",
        "  ranks 0, 1, 3  1.0",
        "  rank 2         1.0000001192092896",
        "Also different: value['model'].2.bias.",
    ]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda odd: odd, "value differs between ranks 0, 2, 3 and rank 1\n.*False\n.*True"),
        (lambda odd: [0] * (2 + odd), "of 2 items\n  rank 1 +a sequence of 3 items"),
        (lambda odd: dict.fromkeys("ab"[: 1 + odd]), r"value\['b'\].*\n.*missing\n  rank 1 +None"),
        (lambda odd: {"a": {"b": 1} if odd else 1}, r"value\['a'\] differs.*\n.*\n.*a mapping$"),
        (lambda odd: [] if odd else {}, "a mapping\n.*a sequence of 0 items"),
        (lambda odd: SimpleNamespace(rng=random.Random(odd)), r"value.rng.__getstate__"),
        (lambda odd: Slotted(odd), r"value.*\['value'\] differs"),
        (lambda odd: ValueError(odd), r"value.__reduce__"),
        (lambda odd: lambda: odd, r"value.__closure__\[0\]"),
        (lambda odd: numpy.ma.array([1, 2], mask=[odd, False]), "value.__getstate__"),
        (lambda odd: WithExtraState(odd), r"value._extra_state differs"),
        (lambda odd: ordered("ab" if odd else "ba"), r"value.named_parameters\(\)"),
        (lambda odd: OrderedDict.fromkeys("ab" if odd else "ba"), r"keys\(\).*\n.*'b', 'a'"),
        (lambda odd: layers(["ReLU", "Tanh"][:: -1 if odd else 1]), r"value.named_modules\(\)"),
        (
            lambda odd: nn.Sequential(nn.ReLU() if odd else nn.GELU()),
            r"(?s)value.0.__class__.*ReLU",
        ),
        (lambda odd: nn.Sequential(nn.Dropout().train(odd)), "value.0.training differs"),
        (lambda odd: nn.Dropout(0.1 * odd), "value.p differs"),
        (lambda odd: ordered("a").requires_grad_(odd), "value.a.requires_grad differs"),
        (lambda odd: nn.Sequential(keeping(torch.tensor(odd))), "value.0.kept differs"),
        (lambda odd: keeping({"a": [torch.tensor(odd)]}), r"value.kept\['a'\]\[0\] differs"),
        (lambda odd: {1, 2 + odd}, r"value\{2\} differs"),
        (lambda odd: torch.zeros(2, 3 + odd), r"float32\[2, 3\]\n.*float32\[2, 4\]"),
        (lambda odd: torch.zeros(2).to(torch.int32 if odd else torch.float32), "int32"),
        (lambda odd: torch.tensor(math.nan if odd else 0.0), "rank 1 +nan"),
        (lambda odd: torch.tensor([1 + 1j * odd]), r"\(1\+1j\)"),
        (lambda odd: torch.eye(1000)[:, : 1000 - odd].sum(1, True).expand(-1, 600), r"\[999, 0\]"),
        (lambda odd: Batch(Pair(0, numpy.array([0, odd]))), r"value.tokens.right.* at \[1\]"),
        (lambda odd: "a" * 500 + "bc"[odd] + "a" * 500, r"\.\.\.a{50}ca{49}\.\.\.$"),
    ],
)
def test_a_difference_raises_on_every_rank(world, make, expected):
    assert re.search(expected, differs(world, make(world.rank == 1)))


def test_optimizers_state(world):
    train(model := mlp(world), optimizer := adam(model), torch.ones(2, 8, device=world.device))
    optimizer.state[model[0].bias]["exp_avg"][0] += world.rank == 3
    assert differs(world, optimizer).startswith("value.state[1]['exp_avg'] differs")


def test_dtensors_replicas_are_compared_and_shards_are_not(world):
    def spread(value):
        local = torch.full((2,), float(value), device=world.device)
        return DTensor.from_local(local, world.mesh(dp=2, tp=2), [Replicate(), Shard(0)])

    world.assert_same(spread(world.rank % 2))
    assert "between rank 1 and rank 3" in differs(world, spread(world.rank == 3))


def test_nothing_to_compare_is_no_pass(world):
    model = mlp(world)
    with pytest.raises(
        ValueError, match="nothing to compare: the value is empty, or holds only None"
    ):
        world.assert_same([p.grad for p in model.parameters()])
    with pytest.raises(ValueError, match="the value is empty"):
        world.assert_same(nn.ReLU().state_dict())
    model.register_buffer("replicated", torch.ones(2, device=world.device))
    optimizer = adam(fully_shard(model, mesh=world.mesh(dp=-1)))
    for value in model, optimizer, {"step": torch.tensor(3), "weight": model[0].weight.detach()}:
        with pytest.raises(ValueError, match="no two ranks hold the same part of value"):
            world.assert_same(value)
    world.assert_same(fully_shard(mlp(world), mesh=world.mesh(replicate=2, shard=2)))
    world.assert_same(nn.parallel.DistributedDataParallel(mlp(world)))
    world.assert_same(None)


@pytest.mark.parametrize(
    "paired",
    [
        lambda grads: list(grads.items()),
        lambda grads: grads.items(),
        lambda grads: {"grads": [[name, grad] for name, grad in grads.items()]},
        lambda grads: zip(grads, grads.values(), strict=True),
        lambda grads: enumerate(grads.values(), 1),
        lambda grads: [("layer", list(grads.values()))],
        lambda grads: map(grads.get, grads),
        lambda grads: itertools.chain(grads.items()),
    ],
    ids=["pairs", "items", "nested", "zip", "enumerate", "grouped", "map", "chain"],
)
def test_names_do_not_stand_in_for_missing_gradients(world, paired):
    one = torch.ones(1, device=world.device)
    with pytest.raises(ValueError, match="holds only None"):
        world.assert_same(paired({"weight": None, "bias": None}))
    world.assert_same(paired({"weight": one, "bias": None}))
    for theirs in (one * 2, None):
        assert differs(world, paired({"weight": theirs if world.rank else one, "bias": None}))


def test_a_value_beside_none_is_compared(world):
    for value in ("ok", None), [(0.5, None)], [("ok", None)] * 2, [("lr", 0.1), ("decay", None)]:
        world.assert_same(value)
    assert "value[0][0] differs" in differs(world, [(str(world.rank), None)])


def test_views_keep_their_order_and_iterators_give_their_items(world):
    pairs = [("a", 1), ("b", 2)][:: -1 if world.rank else 1]
    world.assert_same(dict(pairs).items())
    for view in OrderedDict(pairs).items(), OrderedDict(pairs).keys():
        assert "value[0]" in differs(world, view)

    class Repeating(dict):
        def __iter__(self):
            return iter("aa" if world.rank else "a")

        def __len__(self):
            return 2 if world.rank else 1

    assert differs(world, ItemsView(Repeating(a=1)))
    world.assert_same(map(len, [str(world.rank)]))
    holder = SimpleNamespace(batches=enumerate(map(abs, [world.rank, -1, -2])))
    next(holder.batches)
    world.assert_same(holder)
    assert list(holder.batches) == [(1, 1), (2, 2)]
    assert differs(world, itertools.count(world.rank))
    with pytest.raises(TypeError, match="may have no end"):
        world.assert_same(itertools.repeat(1))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda w: w.assert_same([1 if w.rank else threading.Lock()]),
            TypeError,
            r"rank 0: value\[0\]",
        ),
        (lambda w: w.assert_same(torch.ones(1, device="meta")), TypeError, "meta tensor"),
        (lambda w: w.assert_same(1 / w.rank for _ in "a"), RuntimeError, "rank 0: division by"),
        (lambda w: w.subworld(2 + bool(w.rank)), ValueError, r"rank 0 called world.subworld\(2\)"),
        (lambda w: w.subworld(2) if w.rank else w.assert_same(2), ValueError, "the same call"),
        (lambda w: w.subworld(5), ValueError, "from 1 to 4"),
        (lambda w: w.subworld(0), ValueError, "from 1 to 4"),
        (lambda w: w.subworld(2.0), ValueError, "from 1 to 4"),
    ],
)
def test_misuse_raises_on_every_rank(world, call, kind, message):
    with pytest.raises(kind, match=message):
        call(world)
    world.assert_same("still in step")


@pytest.mark.parametrize(
    "level", [pytest.param(c, marks=pytest.mark.world(4, checks=c)) for c in ("default", "off")]
)
def test_record(world, level):
    x, row = torch.ones(2, 3, device=world.device), world.mesh(dp=2, tp=2)["tp"]
    dist.all_reduce(x)
    with world.record() as calls:
        dist.all_reduce(x)
        world.assert_same(x)
        with world.record() as inner:
            DTensor.from_local(x.half(), row, [Shard(0)]).full_tensor().sum().item()
        dist.barrier()
        (dist.recv if world.rank % 2 else dist.send)(x, world.rank ^ 1, group=row.get_group())
    dist.all_reduce(x)
    assert str(calls).splitlines() == [
        "all_reduce float32[2, 3] among 4 ranks, 24 bytes",
        "all_gather float16[2, 3] among 2 ranks, 12 bytes",
        "barrier among 4 ranks",
        f"{('send', 'recv')[world.rank % 2]} float32[2, 3] "
        f"{('to', 'from')[world.rank % 2]} rank {world.rank ^ 1}, 24 bytes",
    ]
    first, *_, last = calls
    assert (first.op, first.ranks, first.peer) == ("all_reduce", (0, 1, 2, 3), None)
    assert (first.dtype, first.shape, first.nbytes) == (torch.float32, (2, 3), 24)
    assert (last.ranks, last.peer) == ((world.rank & 2, world.rank | 1), world.rank ^ 1)
    file, _, line = first.site.rpartition(":")
    with open(file) as source:
        assert source.readlines()[int(line) - 2].strip() == "with world.record() as calls:"
    assert inner == calls[1:2]


def test_record_sees_ddps_calls_in_the_backward_pass(world):
    model = nn.parallel.DistributedDataParallel(mlp(world))
    loss = loss_fn(model, torch.ones(2, 8, device=world.device))
    with world.record() as calls:
        loss.backward()
    assert {call.op for call in calls} == {"all_reduce"}
    assert sum(call.nbytes for call in calls) == sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_subworld(world, n):
    small = world.subworld(n)
    assert (small is None) == (world.rank >= n)
    if small:
        assert (small.rank, small.size, small.device) == (world.rank, n, world.device)
        assert dist.get_process_group_ranks(small.group) == list(range(n))
        small.assert_same(world.rank // n)
        assert n == 1 or "rank 0" in differs(small, small.rank)
        mesh = small.mesh(pp=1, dp=-1)
        assert (mesh["dp"].size(), mesh["pp"].size(), small.mesh(pp=1, dp=n)) == (n, 1, mesh)
        assert (small.subworld(1) is None) == (world.rank > 0)
    assert world.group is dist.group.WORLD
    # The whole world can still make groups together.
    x = torch.ones(1, device=world.device)
    dist.all_reduce(x, group=world.mesh(**{f"after{n}": 2, "rest": 2}).get_group("rest"))
    assert x.item() == 2


@pytest.mark.world(5)
def test_two_dimensions_in_a_subworld(world):
    if small := world.subworld(4):
        mesh, x = small.mesh(dp=2, tp=2), torch.tensor([world.rank], device=world.device)
        gathered = {name: DTensor.from_local(x, mesh[name], [Shard(0)]) for name in ("dp", "tp")}
        assert gathered["dp"].full_tensor().tolist() == [world.rank & 1, world.rank | 2]
        assert gathered["tp"].full_tensor().tolist() == [world.rank & 2, world.rank | 1]
        with pytest.raises(ValueError, match="divided evenly"):
            small.subworld(3)


def test_saved_on_four_ranks_and_resumed_on_two(world, dist_tmp_path):
    model, batch = mlp(world), torch.randn(4, 8).to(world.device)
    if small := world.subworld(2):
        reference = Reference(model, batch, loss_fn, group=small)
    train(model, optimizer := adam(shard(model, world)), batch)
    dcp.save(state_of(model, optimizer), checkpoint_id=dist_tmp_path)
    if small:
        optimizer = adam(model := shard(mlp(world), small))
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=dist_tmp_path, process_group=small.group)
        set_state_dict(model, optimizer, **state)
        train(model, optimizer, batch)
        reference.assert_weights_match(model, adam, batches=[batch, batch])


@pytest.fixture(scope="module")
def checkpoint(dist_tmp_path_factory):
    return dist_tmp_path_factory.mktemp("checkpoint")


@pytest.mark.parametrize("turn", [0, 1])
def test_shared_folders(world, checkpoint, dist_tmp_path_factory, turn):
    fresh = [dist_tmp_path_factory.mktemp("checkpoint") for _ in range(2)]
    assert len({checkpoint, *fresh}) == 3
    assert [list(folder.iterdir()) for folder in fresh] == [[], []]
    world.assert_same([checkpoint, fresh])
    for folder in (checkpoint, *fresh):
        (folder / f"{turn}-{world.rank}").touch()
    assert (checkpoint / f"0-{world.rank}").exists()
    if world.rank == 0:
        # The next test does not feel one rank's extra call.
        dist_tmp_path_factory.mktemp("checkpoint")
    with pytest.raises(ValueError, match="plain name"):
        dist_tmp_path_factory.mktemp("../up")
