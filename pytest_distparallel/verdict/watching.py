"""Decides what to ask and what to report of a world that another launcher has started.

Unlike a rank, such a process may die, fail or idle: that is its launcher's business. Only a broken
rule, an unmatched call and a proved deadlock are ours.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from pytest_distparallel.outcomes import Fault
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.history import History
from pytest_distparallel.protocol.messages import Finding
from pytest_distparallel.protocol.streams import LeftDevice
from pytest_distparallel.protocol.watching import AtHome, Left, Report, Terms
from pytest_distparallel.verdict import blame, deadlock
from pytest_distparallel.verdict.backlog import Backlog
from pytest_distparallel.verdict.explain import stall, watched
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.findings import Breach
from pytest_distparallel.verdict.pairing import has_only_spare_receives
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.rules.checking import breaches
from pytest_distparallel.verdict.rules.evidence import Evidence
from pytest_distparallel.verdict.waiting import QUIET_PATIENCE

# A breach must be seen twice, so far apart: the backend may yet refuse the call, as a test expects.
CHECK_INTERVAL = 1.0
# A process that has ended gives its peers an error, which a test may expect too.
DEPARTURE_GRACE = 2.0
# While a rank is at work outside any call, as when it saves a checkpoint.
WORKING_PATIENCE = 60.0
_MOST_OF_A_RULE = 4


@dataclass(frozen=True)
class _Record(RankRecord):
    is_watched: ClassVar[bool] = True

    kept: History = field(default_factory=History)

    @property
    def history(self) -> History:
        return self.kept


@dataclass
class _Member:
    findings: list[Finding] = field(default_factory=list)
    position: m.Position | None = None
    owed_answers: int = 0
    is_at_home: bool = False
    left: Left | None = None
    is_dead: bool = False

    @property
    def is_living(self) -> bool:
        return self.left is None and not self.is_dead

    @property
    def has_failed(self) -> bool:
        return self.is_dead or bool(self.left and self.left.has_failed)


@dataclass(frozen=True)
class Step:
    reports: Sequence[Report] = ()
    # With a deadlock, which is then the last report, the processes are to be ended.
    is_deadlocked: bool = False
    probe: Sequence[int] = ()
    detailed: bool = False
    # Ask them all where they are, and then call `notice`.
    is_quiet: bool = False


class WatchedWorld:
    def __init__(self, size: int, terms: Terms, narrator: Narrator, now: float) -> None:
        self.size, self._terms, self._narrator = size, terms, narrator
        self._members: dict[int, _Member] = {}
        self._backlog = Backlog()
        self._checked_at = self._moved_at = self._stirred_at = now
        self._clocks: object = None
        self._blocked_since: float | None = None
        # Since the last check: the rules that it doubted, and whether ranks have found anything.
        self._suspected: set[str] = set()
        self._has_findings = False
        # The lines at which each rule has been reported, and the notices that have been given.
        self._told: dict[str, list[object]] = {}
        self._noticed: set[object] = set()

    @property
    def living(self) -> list[int]:
        return [rank for rank, member in self._members.items() if member.is_living]

    @property
    def is_complete(self) -> bool:
        return len(self._members) == self.size

    @property
    def is_over(self) -> bool:
        """A backend that connects on first use lets one rank leave before another has come."""
        return not self.living and (self.is_complete or bool(self._failed))

    @property
    def is_located(self) -> bool:
        return not any(self._members[rank].owed_answers for rank in self.living)

    @property
    def _failed(self) -> set[int]:
        return {rank for rank, member in self._members.items() if member.has_failed}

    def has_room_for(self, rank: int) -> bool:
        """After a failure, a newcomer is of the launcher's next attempt."""
        return rank not in self._members and not self._failed

    def add(self, rank: int) -> None:
        self._members[rank] = _Member()
        self._backlog.add_rank(rank)

    def hear(self, rank: int, message: Message) -> bool:
        """Whether it shows the rank at work."""
        member = self._members[rank]
        match message:
            case m.Recorded(journal):
                return self._backlog.read(rank, journal)
            case Left():
                member.left = message
                return self._backlog.read(rank, message.journal)
            case m.Position():
                member.position, member.owed_answers = message, member.owed_answers - 1
            case AtHome():
                member.is_at_home = self._has_findings = True
            case _ if isinstance(message, Finding):
                member.findings.append(message)
                self._has_findings = True
                return True
        return False

    def lose(self, rank: int) -> None:
        """Its connection has closed."""
        self._members[rank].is_dead = self._members[rank].left is None

    def ask(self, ranks: Iterable[int]) -> list[int]:
        """Notes that each is being probed."""
        for rank in (asked := list(ranks)):
            self._members[rank].owed_answers += 1
        return asked

    # The rules

    def check(self, now: float) -> list[Report]:
        """As often as anything is heard."""
        is_timely = now - self._checked_at >= CHECK_INTERVAL
        if not (self._backlog.is_due or (is_timely and self._has_news)):
            return []
        records = self._records()
        found = self._untold(self._breaches(records))
        is_full = self._backlog.is_full
        sure = [b for b in found if is_full or (is_timely and b.rule in self._suspected)]
        sure = [breach for breach in sure if not self._may_be_refused(breach)]
        if is_timely:
            self._checked_at, self._suspected = now, {b.rule for b in found if b not in sure}
            self._has_findings = False
        if len(sure) == len(found) or is_full:
            self._backlog.shorten({record.rank: record.history for record in records})
        return self._tell(sure, records)

    @property
    def _has_news(self) -> bool:
        return self._backlog.has_news or self._has_findings or bool(self._suspected)

    def check_now(self) -> list[Report]:
        """As a test ends, which this world outlives."""
        if not self._has_news:
            return []
        records = self._records()
        found = self._untold(self._breaches(records))
        return self._tell([b for b in found if not self._may_be_refused(b)], records)

    def start_afresh(self) -> bool:
        """Forget what has been reported, and the calls behind it. Whether there was any."""
        if not self._told:
            return False
        self._told.clear()
        for member in self._members.values():
            member.findings.clear()
        self._backlog.shorten(self._backlog.histories(), recent=0)
        return True

    def conclude(self) -> list[Report]:
        """Once it is over. The last report may only explain."""
        records = self._records()
        reports = self.check_now()
        is_clean = self.is_complete and not (self.living or self._failed)
        if is_clean and self._has_unmatched_calls(records):
            return [*reports, watched.unmatched(records, self._narrator)]
        dead = {rank for rank in self._failed if self._members[rank].is_dead}
        ending = watched.ending(records, self._failed, dead, self._terms.allow, self._narrator)
        return [*reports, ending] if ending and "call-mismatch" not in self._told else reports

    def _has_unmatched_calls(self, records: Sequence[RankRecord]) -> bool:
        if "unmatched-call" in self._terms.allow or "call-mismatch" in self._told:
            return False
        # A receive that nobody waits for ends with its process, and no data is lost.
        counts = {record.rank: record.counts for record in records}
        return blame.has_unpaired_calls(records) and not has_only_spare_receives(counts)

    def _records(self) -> list[RankRecord]:
        records: list[RankRecord] = []
        for rank, history in self._backlog.histories().items():
            member = self._members[rank]
            # Until it shows otherwise, a rank may have chosen another device than we think.
            findings = (*member.findings, *[LeftDevice()] * (not member.is_at_home))
            done = m.Finished(tally=member.left.tally) if member.left else None
            position = member.position if member.is_living else None
            records.append(
                _Record(rank, races=findings, finished=done, position=position, kept=history)
            )
        return records

    def _breaches(self, records: Sequence[RankRecord]) -> list[Breach]:
        allow = [*self._terms.allow, *["tags"] * self._backlog.has_lost_transfers]
        evidence = Evidence.of(records, allow)
        has_all = self.is_complete and self._backlog.is_whole and not self._failed
        return breaches(replace(evidence, is_complete=evidence.is_complete and has_all))

    def _untold(self, found: Sequence[Breach]) -> list[Breach]:
        def is_new(breach: Breach) -> bool:
            told = self._told.get(breach.rule, [])
            # After one mismatch every later call may pair wrongly.
            most = 1 if breach.rule == "call-mismatch" else _MOST_OF_A_RULE
            return len(told) < most and _lines_of(breach) not in told

        return list(filter(is_new, found))

    def _may_be_refused(self, breach: Breach) -> bool:
        """While a rank is in the call. If one has died there, the world's end will tell."""
        for rank, call in breach.paired.items():
            member = self._members[rank]
            if member.is_living and member.position and member.position.awaited == call.issued:
                return True
            if member.is_dead and breach.rule == "call-mismatch":
                return self._backlog.is_last(rank, call)
        return False

    def _tell(self, found: Sequence[Breach], records: Sequence[RankRecord]) -> list[Report]:
        for breach in found:
            self._told.setdefault(breach.rule, []).append(_lines_of(breach))
        return [watched.breach(breach, records, self._narrator) for breach in found]

    # Standstills

    def step(self, now: float, is_anyone_leaving: bool = False) -> Step:
        """At each tick. `is_anyone_leaving` if a process that has left still computes."""
        reports, living = self.check(now), self.living
        positions = {r: p for r in living if (p := self._members[r].position)}
        clocks = [(rank, position.clock) for rank, position in positions.items()]
        if clocks != self._clocks:
            self._clocks, self._moved_at, self._blocked_since = clocks, now, None
        if is_anyone_leaving or any(map(stall.has_busy_child, positions.values())):
            self._stirred_at = now
        is_blocked = len(positions) == len(living) and all(p.blocked for p in positions.values())
        if not is_blocked or is_anyone_leaving or self._failed or not self.is_complete:
            self._blocked_since = None
        elif self._blocked_since is None:
            self._blocked_since = now
        has_stood = self._blocked_since is not None and now - self._blocked_since >= self._stall
        is_detailed = self.is_located and all(p.detailed for p in positions.values())
        if has_stood and is_detailed and (proof := self._deadlock()):
            return Step([*reports, proof], is_deadlocked=True)
        waiting = [bool(position.awaited) for position in positions.values()]
        patience = QUIET_PATIENCE if all(waiting) else WORKING_PATIENCE
        if any(waiting) and now - max(self._moved_at, self._stirred_at) >= patience:
            self._stirred_at = now
            return Step(reports, is_quiet=True)
        probe = self.ask(rank for rank in living if not self._members[rank].owed_answers)
        # Details are costly, and a long transfer is no likelier to be a deadlock the next time.
        is_fresh = has_stood and now - (self._blocked_since or 0) < self._stall + QUIET_PATIENCE
        return Step(reports, probe=probe, detailed=is_fresh and not is_detailed)

    @property
    def _stall(self) -> float:
        stall = math.inf if self._terms.stall is None else self._terms.stall
        return stall if len(self.living) == self.size else max(stall, DEPARTURE_GRACE)

    def _deadlock(self) -> Report | None:
        def placed(record: RankRecord) -> RankRecord:
            if record.finished is None:
                return record
            gone = m.Position(0, "finished", True, tally=record.finished.tally)
            return replace(record, position=gone)

        records = list(map(placed, self._records()))
        stuck = deadlock.stuck_operations({r.rank: r.position for r in records if r.position})
        if not stuck:
            return None
        found = self._untold(self._breaches(records))
        ending = Ending("deadlock", stuck=stuck, breaches=found, allow=self._terms.allow)
        return watched.hang(records, ending, self._narrator)

    def hopeless_mismatch(self) -> Report | None:
        """For a world that is quiet. No other thread can end such waits, if none has a timeout."""
        records = self._located()
        waits = {r.rank: r.position.waits for r in records if r.position}
        for breach in self._breaches(records):
            if breach.rule == "call-mismatch" and all(
                any(call.issued in wait for wait in waits.get(rank, ()))
                for rank, call in breach.paired.items()
            ):
                return watched.breach(breach, records, self._narrator, Fault.HUNG)
        return None

    def notice(self) -> str | None:
        """For a world that is quiet, once for each set of lines at which it waits."""
        living = [record for record in self._records() if self._members[record.rank].is_living]
        text = self.whereabouts()
        if text is None or (key := watched.awaited_lines(living)) in self._noticed:
            return None
        self._noticed.add(key)
        return text.text

    def whereabouts(self) -> Report | None:
        """Of a world that has been located, if any of its ranks waits."""
        return watched.standstill(self._located(), self._failed, self.size, self._narrator)

    def overdue(self) -> Report:
        """For a world that has been located."""
        ending = Ending("deadline", self._terms.deadline or 0, allow=self._terms.allow)
        return watched.hang(self._located(), ending, self._narrator)

    def _located(self) -> list[RankRecord]:
        return [
            replace(r, position=None) if self._members[r.rank].owed_answers else r
            for r in self._records()
        ]

    def absence(self) -> str | None:
        """Once, if the ranks here go on without others, which must then be elsewhere."""
        if self.is_complete or "absence" in self._noticed:
            return None
        calls = (c for history in self._backlog.histories().values() for c in history.operations)
        # A first call may still be waiting for a rank that is slow to start.
        has_got_on = any(c.number > 1 and not lanes.is_creation(c.lane) for c in calls)
        if not (has_got_on or (not self.living and not self._failed)):
            return None
        self._noticed.add("absence")
        return watched.absence(self._members, self.size)


def _lines_of(breach: Breach) -> object:
    return {step.site for steps in breach.steps.values() for step in steps}
