"""Every call that a rank made in one run, and the lines of the journal that they are read from.

The first call of a kind is a line of JSON. Each other line is a letter, and then some numbers.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.codec import decode

# The id of the first call of its kind; its own id, its number and its batch.
REPEAT = "c"
# The id of a call, the rank's count of events, and in JSON the thread whose wait for it has ended.
WAITED = "w"
# The id of a call that the backend refused outright.
REFUSED = "r"
# The id of a call whose wait raised, and the count of events.
BROKE = "b"
# The count of events from which the calls' numbers cannot be trusted.
LOST_COUNT = "x"
# A line repeats only one of the last so many kinds.
MOST_KINDS = 4096


@dataclass(frozen=True)
class History:
    operations: Sequence[Operation] = ()
    # Each wait that ended: the thread, the rank's count of events then, and the call's id.
    waits: Sequence[tuple[str, int, int]] = ()
    # By the id of each call whose wait raised, the count of events then.
    broken: Mapping[int, int] = field(default_factory=dict)
    trusted_until: float = math.inf

    def tally(self) -> Tally:
        """With no checksums."""
        calls = [call for call in self.operations if call.number]
        counts = Counter(call.lane for call in calls)
        lanes = {call.lane: (call.members, counts[call.lane], 0) for call in calls}
        return Tally(lanes, not self.broken and self.trusted_until == math.inf)

    @classmethod
    def read(cls, parts: Iterable[str]) -> History:
        reader = Reader()
        for part in parts:
            reader.read(part)
        return reader.history()


class Reader:
    """Takes a journal in parts. They may overlap, and a crash may have torn one's last line."""

    def __init__(self) -> None:
        self.calls: dict[int, Operation] = {}
        self.broken: dict[int, int] = {}
        self._kinds: dict[int, Operation] = {}
        self._waits: dict[tuple[str, int, int], None] = {}
        self._trusted_until = math.inf
        self._refused: set[int] = set()
        # The id up to which a call that is not held has been forgotten.
        self._passed = 0

    def read(self, part: str) -> None:
        for line in part.split("\n")[:-1]:
            if line.startswith("{"):
                if isinstance(call := decode(line.encode()), Operation):
                    self._kinds[call.issued] = call
                    self._add(call)
                continue
            letter, number, *rest = line.split(" ")
            first = int(number)
            if letter == REPEAT and first in self._kinds:
                self._add(self._kinds[first].again(*map(int, rest)))
            elif letter == WAITED:
                self._waits[json.loads(" ".join(rest[1:])), int(rest[0]), first] = None
            elif letter == REFUSED:
                self._refused.add(first)
                self.calls.pop(first, None)
            elif letter == BROKE:
                self.broken.setdefault(first, int(rest[0]))
            elif letter == LOST_COUNT:
                self._trusted_until = min(self._trusted_until, first)

    def _add(self, call: Operation) -> None:
        if call.issued > self._passed and call.issued not in self._refused:
            self.calls[call.issued] = call

    def history(self) -> History:
        calls = [self.calls[issued] for issued in sorted(self.calls)]
        return History(calls, list(self._waits), dict(self.broken), self._trusted_until)

    def forget(self, calls: Iterable[Operation]) -> None:
        """No part may now be older than one that has been read."""
        self._passed = max([self._passed, *self.calls, *self._refused])
        self._refused.clear()
        for call in calls:
            del self.calls[call.issued]
            self.broken.pop(call.issued, None)
        self._waits = {wait: None for wait in self._waits if wait[2] in self.calls}
        self._kinds = dict(list(self._kinds.items())[-MOST_KINDS:])
