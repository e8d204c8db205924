"""Which ranks of a deadlock are its culprits."""

from dataclasses import replace

import pytest
from sample_records import barrier

from pytest_distparallel.verdict.explain.culprits import cycles, suspicion_of


@pytest.mark.parametrize(
    ("waits", "suspicion", "found"),
    [
        ({0: {2}, 1: {3}, 2: {3}, 3: {2}}, {}, [{2, 3}]),
        ({0: {1}, 1: {2}, 3: {2}}, {}, [{1, 2, 3}]),
        ({0: {1}, 1: {2}, 2: {0, 3}, 3: {2}}, {}, [{2, 3}]),
        ({0: {1}, 1: {2}, 2: {0, 3}, 3: {2}}, {0: 1}, [{0, 1, 2}]),
        ({0: {1}, 1: {0}, 2: {3}, 3: {2}}, {3: 1}, [{2, 3}, {0, 1}]),
        ({0: {1}, 1: set()}, {}, [{1}]),
    ],
)
def test_the_shortest_cycle_through_the_most_suspect_rank_comes_first(waits, suspicion, found):
    assert cycles(waits, suspicion) == found


def test_a_rank_stands_out_by_a_call_of_its_own_or_one_that_it_skipped():
    def calls(*names):
        made = [barrier(0, 1, 2) for _ in names]
        numbers = [names[: place + 1].count(name) for place, name in enumerate(names)]
        return [
            replace(call, issued=place, name=name, lane=name, number=number)
            for place, (call, name, number) in enumerate(zip(made, names, numbers, strict=True))
        ]

    for theirs, own in (("ab", "ac"), ("ab", "aa"), ("a", "b")):
        suspicion = suspicion_of({0: calls(*theirs), 1: calls(*own), 2: calls(*theirs)}, {})
        assert max(suspicion, key=suspicion.get) == 1, (own, suspicion)
