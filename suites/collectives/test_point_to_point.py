"""Sends and receives, which pipelines are made of."""

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel import unsupported
from pytest_distparallel.suites.collectives.dtypes import (
    FLOATS,
    INTEGERS,
    RARE,
    available,
    beyond_the_rules,
)
from pytest_distparallel.suites.collectives.forms import POINT_TO_POINT, send_recv
from pytest_distparallel.suites.collectives.sweep import (
    check,
    check_equal,
    name_of,
    optional,
    sweep,
)
from pytest_distparallel.suites.collectives.trial import Case, Trial

each_form = pytest.mark.parametrize("form", POINT_TO_POINT, ids=name_of)


@pytest.fixture(autouse=True)
def peers(world):
    world.require("point_to_point")
    if world.size == 1:
        pytest.skip("one rank has nobody to send to")


@pytest.fixture
def trial(world):
    return Trial(world, Case(send_recv), None, range(world.size))


@each_form
def test_transfer(world, form):
    cases = [Case(form, shape) for shape in [(), (1,), (7,), (3, 5), (262_147,)]]
    sweep(world, [*cases, Case(form, layout="offset")], required=True)


@each_form
def test_empty(world, form):
    sweep(world, [Case(form, (0,)), Case(form, (3, 0)), Case(form)])


@pytest.mark.parametrize(
    "dtypes",
    [[*FLOATS, *INTEGERS, torch.bool], pytest.param(RARE, marks=beyond_the_rules)],
    ids=["common", "rare"],
)
def test_dtypes(world, dtypes):
    usable = [dtype for dtype in dtypes if available(world, dtype)]
    # The plain case comes first: XCCL connects a pair of ranks before it looks at the dtype, so
    # a rank that has been refused would leave its other neighbour waiting.
    plain = Case(send_recv)
    # int16 comes last, as its refusal leaves NCCL and XCCL unusable.
    usable.sort(key=lambda dtype: dtype == torch.int16)
    sweep(world, [plain, *(Case(form, (7,), dtype) for dtype in usable for form in POINT_TO_POINT)])


@beyond_the_rules
@pytest.mark.parametrize("layout", ["column", "transposed"])
def test_layout(world, layout):
    sweep(world, [Case(form, layout=layout) for form in POINT_TO_POINT])


def test_within_a_subgroup(world):
    """Peers are named by global rank, and the backend is given ranks within the group."""
    if world.size < 3:
        pytest.skip("a subgroup of two needs a third rank to leave out")
    group = dist.new_group(list(range(1, world.size)))
    if world.rank > 0:
        sweep(world, [Case(form) for form in POINT_TO_POINT], required=True, group=group)


@beyond_the_rules
def test_receive_from_any_rank(world, trial):
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    with optional(world):
        work = dist.irecv(trial.output(trial.value(before)))
    dist.send(trial.input(trial.value(world.rank)), after)
    work.wait()
    sender = dist.recv(trial.output(trial.value(before, 1))) if world.rank > 0 else before
    if after > 0:
        dist.send(trial.input(trial.value(world.rank, 1)), after)
    check(trial)
    check_equal(sender, before)


@beyond_the_rules
def test_tags_match_messages_out_of_order(world, trial):
    messages = {tag: trial.value(0, tag) for tag in (1, 2)}
    works, received = [], []
    if world.rank == 0:
        works = [dist.isend(trial.input(messages[tag]), 1, tag=tag) for tag in (1, 2)]
    elif world.rank == 1:
        received = [trial.output(messages[tag]) for tag in (2, 1)]
        works = [dist.irecv(t, 0, tag=tag) for t, tag in zip(received, (2, 1), strict=True)]
    for work in works:
        work.wait()
    # torch documents that a backend may have no tags, and then messages arrive in order.
    if [tensor.tolist() for tensor in received] == [m.tolist() for m in messages.values()]:
        unsupported("tags are ignored: messages match in the order sent")
    check(trial)


def test_objects(world):
    def objects(rank):
        return [{"from": rank}, "é" * (rank + 1), None]

    if world.rank > 0:
        received = [0, 0, 0]
        dist.recv_object_list(received, world.rank - 1, device=world.device)
    if world.rank < world.size - 1:
        dist.send_object_list(objects(world.rank), world.rank + 1, device=world.device)
    if world.rank > 0:
        check_equal(received, objects(world.rank - 1))
