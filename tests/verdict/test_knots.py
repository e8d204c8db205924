"""Which ranks of a deadlock are its heart."""

import pytest

from pytest_distparallel.verdict.knots import knots


@pytest.mark.parametrize(
    ("waits", "oddity", "found"),
    [
        ({0: {2}, 1: {3}, 2: {3}, 3: {2}}, {}, [{2, 3}]),
        ({0: {1}, 1: {2}, 3: {2}}, {}, [{1, 2, 3}]),
        ({0: {1}, 1: {2}, 2: {0, 3}, 3: {2}}, {}, [{2, 3}]),
        ({0: {1}, 1: {2}, 2: {0, 3}, 3: {2}}, {0: 1}, [{0, 1, 2}]),
        ({0: {1}, 1: {0}, 2: {3}, 3: {2}}, {3: 1}, [{2, 3}, {0, 1}]),
        ({0: {1}, 1: set()}, {}, [{1}]),
    ],
)
def test_the_shortest_cycle_through_the_oddest_rank_comes_first(waits, oddity, found):
    assert knots(waits, oddity) == found
