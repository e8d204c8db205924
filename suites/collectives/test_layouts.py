"""A tensor that is not contiguous gives the right answer or is refused."""

import pytest

from pytest_distparallel.suites.collectives.forms import COLLECTIVES
from pytest_distparallel.suites.collectives.sweep import name_of, sweep
from pytest_distparallel.suites.collectives.trial import Case

# What the backend does with such tensors is the question, so they must not fail a rule.
pytestmark = pytest.mark.world(checks="default")
each_form = pytest.mark.parametrize("form", COLLECTIVES, ids=name_of)


@each_form
def test_column_view(world, form):
    sweep(world, [Case(form, (7,), layout="column"), Case(form, layout="column", async_op=True)])


@each_form
def test_transposed(world, form):
    sweep(world, [Case(form, shape, layout="transposed") for shape in [(3, 5), (2, 3, 4)]])
