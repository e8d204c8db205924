"""The calls of a watched world that the rules still need, so that memory stays flat."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.history import History, Reader

# So many of each rank's last calls stay, since the rules on order compare them with later ones.
RECENT = 256
# With more on one rank, it is time to look at them. With `MOST`, they go even if they are unpaired.
MANY, MOST = 4096, 16384


class Backlog:
    def __init__(self) -> None:
        self._readers: dict[int, Reader] = {}
        # The start of each rank's next batch, as far as it has been read ahead.
        self._tails: dict[int, str] = {}
        self._added = 0
        self.is_whole = True
        # Whether transfers have gone without their partners, so that the rest are out of order.
        self.has_lost_transfers = False

    def add_rank(self, rank: int) -> None:
        self._readers[rank] = Reader()

    def read(self, rank: int, lines: str) -> bool:
        """A batch of a rank's journal, or the start of the next. Whether any of it was new."""
        lines, tail = lines[: lines.rfind("\n") + 1], self._tails.get(rank, "")
        if tail.startswith(lines):
            return False
        self._tails[rank], reader = lines, self._readers[rank]
        reader.read(new := lines.removeprefix(tail))
        self._added += new.count("\n")
        return True

    @property
    def has_news(self) -> bool:
        return self._added > 0

    @property
    def is_due(self) -> bool:
        return self._added > MANY * len(self._readers) or (self.has_news and self.is_full)

    @property
    def is_full(self) -> bool:
        return any(len(reader.calls) > MOST for reader in self._readers.values())

    def is_last(self, rank: int, call: Operation) -> bool:
        return call.issued == max(self._readers[rank].calls)

    def histories(self) -> dict[int, History]:
        return {rank: self._readers[rank].history() for rank in sorted(self._readers)}

    def shorten(self, histories: Mapping[int, History], recent: int = RECENT) -> None:
        """Once the rules have seen these. Calls that pair up go together."""
        self._added = 0
        old = {rank: history.operations[: -recent or None] for rank, history in histories.items()}
        reached = {rank: last_numbers(calls) for rank, calls in old.items()}
        floors: dict[str, int] = {}
        for rank, history in histories.items():
            # These two kinds tell the rules which later calls not to trust.
            kept = {c.lane: c.issued for c in old[rank] if c.peer == lanes.ANY_SOURCE}.values()
            done, rest = [], []
            for call in old[rank]:
                if call.lane not in floors:
                    members = reached.keys() & call.members if call.number else reached
                    floors[call.lane] = min(reached[m].get(call.lane, -1) for m in members)
                is_paired = call.number <= floors[call.lane]
                if is_paired and call.issued not in kept and call.issued not in history.broken:
                    done.append(call)
                elif call.issued not in kept:
                    rest.append(call)
            if len(rest) > MOST - RECENT:
                done += (lost := rest[:-MANY])
                self.has_lost_transfers |= any(call.peer is not None for call in lost)
            self.is_whole &= not done
            self._readers[rank].forget(done)


def last_numbers(calls: Iterable[Operation]) -> dict[str, int]:
    return {call.lane: call.number for call in calls}


def unanswered(calls: Mapping[int, Sequence[Operation]]) -> dict[int, tuple[Operation, set[int]]]:
    """Each rank's first call that others have not made, with those others."""
    reached = {rank: last_numbers(made) for rank, made in calls.items()}
    unsure = {c.lane for made in calls.values() for c in made if c.peer == lanes.ANY_SOURCE}
    found = {}
    for rank, made in calls.items():
        for call in made:
            if call.peer is not None and lanes.with_source(call.lane, lanes.ANY_SOURCE) in unsure:
                continue
            members = reached.keys() & call.members
            if missing := {m for m in members if reached[m].get(call.lane, 0) < call.number}:
                found[rank] = call, missing
                break
    return found
