"""Every reduce op, on every collective that reduces, in every dtype that gives it a meaning."""

import pytest
import torch

from pytest_distparallel.suites.collectives.dtypes import (
    EACH_DTYPE,
    FLOATS,
    INTEGERS,
    available,
    beyond_the_rules,
    require,
)
from pytest_distparallel.suites.collectives.forms import REDUCE_SCATTERS, REDUCES, REDUCTIONS
from pytest_distparallel.suites.collectives.sweep import name_of, sweep
from pytest_distparallel.suites.collectives.trial import Case

EXACT = [*INTEGERS, torch.bool]
DTYPES_OF = {
    "PRODUCT": [*FLOATS, *EXACT],
    "MIN": [*FLOATS, *EXACT],
    "MAX": [*FLOATS, *EXACT],
    "AVG": FLOATS,
    "PREMUL_SUM": FLOATS,
    "BAND": EXACT,
    "BOR": EXACT,
    "BXOR": EXACT,
}


def with_op(op, *more):
    return pytest.param(op, *more, marks=beyond_the_rules if op in ("BAND", "BOR", "BXOR") else ())


def short_and_long(forms, op, dtype):
    cases = [Case(form, (67,), dtype, op) for form in forms]
    return cases + [Case(form, (3,), dtype, op, async_op=True) for form in forms]


@pytest.mark.parametrize("dtype", EACH_DTYPE, ids=name_of)
def test_sum(world, dtype):
    require(world, dtype)
    sweep(world, short_and_long(REDUCTIONS, "SUM", dtype))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [with_op(op, dtype) for op in DTYPES_OF for dtype in DTYPES_OF[op]],
    ids=name_of,
)
def test_reduce(world, op, dtype):
    require(world, dtype)
    sweep(world, short_and_long(REDUCES, op, dtype))


@pytest.mark.parametrize("op", [with_op(op) for op in DTYPES_OF])
def test_reduce_scatter(world, op):
    dtypes = [dtype for dtype in DTYPES_OF[op] if available(world, dtype)]
    sweep(world, [Case(form, (67,), dtype, op) for dtype in dtypes for form in REDUCE_SCATTERS])


@pytest.mark.parametrize("forms", [REDUCES, REDUCE_SCATTERS], ids=["reduce", "reduce_scatter"])
@pytest.mark.parametrize("op", ["SUM", "AVG"])
def test_lengths_around_a_vector(world, op, forms):
    """A kernel's vectorised body and its scalar tail must both scale exactly once."""
    shapes = [(), *((length,) for length in (1, 2, 4, 8, 16, 28, 31, 32, 33, 48))]
    sweep(world, [Case(form, shape, op=op) for form in forms for shape in shapes])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_sum_near_the_range_limits(world, dtype):
    require(world, dtype)
    info = torch.finfo(dtype)
    magnitudes = (info.max / world.size, info.smallest_normal * 4)
    sweep(world, [Case(f, (33,), dtype, magnitude=m) for f in REDUCTIONS for m in magnitudes])


def test_average_whose_sum_would_overflow(world):
    """torch documents AVG as dividing first, which is what keeps float16 gradients finite."""
    world.require("float16")
    largest = torch.finfo(torch.float16).max
    sweep(world, [Case(f, (33,), torch.float16, "AVG", magnitude=largest) for f in REDUCTIONS])
