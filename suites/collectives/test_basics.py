"""Each collective on float32, which the other suites take for granted."""

import pytest

from pytest_distparallel.suites.collectives.forms import COLLECTIVES
from pytest_distparallel.suites.collectives.sweep import name_of, sweep
from pytest_distparallel.suites.collectives.trial import Case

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
