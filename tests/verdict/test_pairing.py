import pytest

from pytest_distparallel.protocol.calls import Tally
from pytest_distparallel.protocol.lanes import ANY_SOURCE, transfer_lane
from pytest_distparallel.verdict.pairing import has_only_spare_receives


def transfers(count, source=0):
    return {transfer_lane("group", 0, source, 1): ((source, 1), count, 0)}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (transfers(1), transfers(1), False),
        (transfers(1), transfers(2), True),
        ({}, transfers(1, ANY_SOURCE), True),
        (transfers(2), transfers(1), False),
        (transfers(2), transfers(1, ANY_SOURCE), False),
        ({"group": ((0, 1), 1, 0)}, transfers(1), False),
    ],
)
def test_spare_receives(first, second, expected):
    assert has_only_spare_receives({0: Tally(first), 1: Tally(second)}) == expected
