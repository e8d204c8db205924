"""Each collective on float32, which the other suites take for granted."""

import pytest
import torch.distributed as dist

from pytest_distparallel.suites.collectives.forms import COLLECTIVES
from pytest_distparallel.suites.collectives.sweep import name_of, sweep
from pytest_distparallel.suites.collectives.trial import Case, Form

# Backends change algorithm with size. The last is 1 MiB, and divides by no small world size.
SHAPES = [(), (1,), (7,), (64,), (3, 5), (2, 3, 11)]
LARGE = (262_147,)

each_form = pytest.mark.parametrize("form", COLLECTIVES, ids=name_of)


@each_form
def test_collective(world, form):
    cases = [
        Case(form, shape, async_op=async_op, root=root + async_op)
        for root, shape in enumerate(SHAPES)
        for async_op in (False, True)
    ]
    sweep(world, [*cases, Case(form, layout="offset"), Case(form, LARGE)], required=True)


@each_form
def test_empty(world, form):
    # The plain case last shows that the ranks are still in step.
    sweep(world, [Case(form, (0,)), Case(form, (3, 0), async_op=True), Case(form)])


def test_all_gather_coalesced_of_as_many_tensors_as_ranks(world):
    """A backend that takes the lists the other way round cannot tell by their lengths."""

    def call(t):
        ranks = range(t.size)
        outputs = [[t.output(t.value(rank, slot)) for slot in ranks] for rank in ranks]
        inputs = [t.input(t.value(t.rank, slot)) for slot in ranks]
        return dist.all_gather_coalesced(outputs, inputs, **t.options)

    sweep(world, [Case(Form("all_gather_coalesced", call))])
