"""Whether ranks may begin the next test of a window, before the controller has judged the last.

They may only if that verdict is sure to be a pass which keeps the ranks, so that nothing has run
which a run of one test at a time would have left out.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.codec import decode, type_of
from pytest_distparallel.verdict.pairing import unpaired_lanes

# In seconds. Ranks get no further ahead of a controller that is suspended, or waits for a pager.
LONGEST_WINDOW = 1.0
# A test that takes longer may have missed its deadline, which only the controller can tell.
SLOW_TEST = 0.1
# These bear on no verdict of a test that passes. A new kind of message closes the window.
_ROUTINE = {m.Holding, m.JUnitRecord, m.Logged, m.Position, m.Recorded, m.Shown, m.TimeLimit}


class Window:
    """As the ranks' host keeps it. The first of the tests has begun."""

    def __init__(self, tests: Sequence[m.RunTest], size: int, now: float) -> None:
        self._tests, self._size, self._closes_at = deque(tests), size, now + LONGEST_WINDOW
        # Decoded all at once, which takes half the time.
        self._finished: dict[int, bytes] = {}
        self._parameters: list[bytes] = []
        self._elapsed = 0.0

    def count(self, seconds: float) -> None:
        """Time for which the host has listened. At other times it may be holding the ranks up."""
        self._elapsed += seconds

    def stamp(self, pool: int) -> m.FromRank | None:
        """What is to go ahead of a message from one of the ranks."""
        if self._elapsed < SLOW_TEST:
            return None
        return m.FromRank(pool, 0, self._tests[0].run, m.Elapsed(self._elapsed))

    def extend(self, tests: Sequence[m.RunTest], now: float) -> None:
        self._tests += tests
        self._closes_at = now + LONGEST_WINDOW

    def hear(
        self, rank: int, run: int, line: bytes, now: float
    ) -> m.RunTest | m.WindowClosed | None:
        """Takes an encoded message. Gives the test to begin, or the end, or None to wait."""
        if (kind := type_of(line)) in _ROUTINE:
            return None
        if kind not in (m.Finished, m.Parameters) or run != self._tests[0].run:
            return m.WindowClosed()
        if kind is m.Parameters:
            self._parameters.append(line)
        else:
            self._finished[rank] = line
        if len(self._finished) < self._size:
            return None
        self._tests.popleft()
        has_passed = self._elapsed < SLOW_TEST and self._has_passed()
        self._finished, self._parameters, self._elapsed = {}, [], 0
        may_go_on = has_passed and self._tests and now < self._closes_at
        return self._tests[0] if may_go_on else m.WindowClosed()

    def _has_passed(self) -> bool:
        try:
            finished: dict[int, Any] = {rank: decode(line) for rank, line in self._finished.items()}
            parameters: list[Any] = [decode(line) for line in self._parameters]
        except ValueError:
            return False
        return len({each.own for each in parameters}) < 2 and is_plain_pass(finished)


def is_plain_pass(by_rank: Mapping[int, m.Finished]) -> bool:
    """For ranks that have all finished, and have told of nothing else."""
    tallies = {rank: finished.tally for rank, finished in by_rank.items()}
    return (
        all(map(_leaves_nothing_to_judge, by_rank.values()))
        and len({tuple(tally.step) for tally in tallies.values()}) == 1
        and not unpaired_lanes(tallies)
    )


def _leaves_nothing_to_judge(done: m.Finished) -> bool:
    phases = [r.when for r in done.results if r.subtest is None] or [t[0] for t in done.times]
    return (
        "call" in phases
        and done.tally.comparable
        and not (done.spoiled or done.refused or done.needs_journal or done.snapshots)
        and not any(done.parcels.values())
    )
