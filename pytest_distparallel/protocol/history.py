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
        """Parts may overlap, and a crash may have torn the last line of one."""
        calls: dict[int, Operation] = {}
        waits: dict[tuple[str, int, int], None] = {}
        broken: dict[int, int] = {}
        refused, trusted_until = set(), math.inf
        for line in (line for part in parts for line in part.split("\n")[:-1]):
            if line.startswith("{"):
                if isinstance(call := decode(line.encode()), Operation):
                    calls[call.issued] = call
                continue
            letter, first, *rest = line.split(" ")
            if letter == REPEAT and int(first) in calls:
                issued, number, batch = map(int, rest)
                calls[issued] = calls[int(first)].again(issued, number, batch)
            elif letter == WAITED:
                waits[json.loads(" ".join(rest[1:])), int(rest[0]), int(first)] = None
            elif letter == REFUSED:
                refused.add(int(first))
            elif letter == BROKE:
                broken.setdefault(int(first), int(rest[0]))
            elif letter == LOST_COUNT:
                trusted_until = min(trusted_until, int(first))
        made = [calls[issued] for issued in sorted(calls.keys() - refused)]
        return cls(made, list(waits), broken, trusted_until)
