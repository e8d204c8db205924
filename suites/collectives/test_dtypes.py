"""Collectives that only move data give back every bit, in every dtype."""

import pytest

from pytest_distparallel.suites.collectives.dtypes import EACH_DTYPE, require
from pytest_distparallel.suites.collectives.forms import MOVES
from pytest_distparallel.suites.collectives.sweep import name_of, sweep
from pytest_distparallel.suites.collectives.trial import Case


@pytest.mark.parametrize("dtype", EACH_DTYPE, ids=name_of)
def test_moves(world, dtype):
    require(world, dtype)
    # Transports that work in words have to pad odd lengths of one-byte types.
    lengths = (1, 3, 7, 33) if dtype.itemsize == 1 else (33,)
    sweep(world, [Case(form, (length,), dtype) for form in MOVES for length in lengths])
