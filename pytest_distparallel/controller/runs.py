"""Waits for the ranks to finish one piece of work, and decides when to stop waiting."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.settings import DEFAULT_TIMEOUT
from pytest_distparallel.verdict import deadlock, pairing
from pytest_distparallel.verdict.records import Ending
from pytest_distparallel.wire.messages import TimeLimit

_PROBE_INTERVAL = 0.2
# Once one rank has failed: how often to ask, and how long the others and its own teardown get.
_FAILURE_PROBE_INTERVAL = 0.04
_PEER_GRACE = 1.25
_TEARDOWN_GRACE = 5.0
# How long a rank that was at a prompt keeps the terminal while it runs a command.
_PROMPT_GRACE = 0.5


@dataclass(frozen=True)
class Limits:
    stall: float | None
    # From the world marker, and from --dist-timeout.
    test_timeout: float | None
    run_timeout: float | None

    def deadline(self, other: TimeLimit | None = None) -> float:
        """The test's own limit, else pytest-timeout's, else the run's."""
        if self.test_timeout or other is None or other.seconds is None:
            return self.test_timeout or self.run_timeout or DEFAULT_TIMEOUT
        return min(other.seconds, math.inf if other.from_marker else self.run_timeout or math.inf)


def watch(pool: Pool, limits: Limits) -> Ending:
    """On return, the records of a test that went wrong say where each rank is."""
    ending = _Watch(pool, limits).run()
    records = pool.records
    if ending.kind == "finished" and not any(
        record.exited or record.failures for record in records
    ):
        if not pairing.unpaired_lanes({r.rank: r.finished.tally for r in records if r.finished}):
            return ending
        ending = Ending("unpaired")
    if ending.kind != "deadlock":
        for record in records:
            record.position = None
        pool.locate()
    return ending


class _Watch:
    def __init__(self, pool: Pool, limits: Limits) -> None:
        self._pool, self._limits, self._now = pool, limits, pool.console.now
        self._started = self._now()
        self._interval = min(_PROBE_INTERVAL, (limits.stall or math.inf) / 2)
        self._next_probe = self._started + self._interval
        self._doomed_at: float | None = None
        self._probed = False
        self._clocks: dict[int, tuple[TimeLimit | None, float]] = {}
        # The ranks' clocks while all of them have been blocked, and since when.
        self._standstill: list[int] | None = None
        self._standstill_since = 0.0
        self._prompted = (0, -math.inf)

    def run(self) -> Ending:
        pool = self._pool
        while any(record.is_busy for record in pool.records):
            if ending := self._check():
                return ending
            pool.hosts.poll(max(self._next_probe - self._now(), _FAILURE_PROBE_INTERVAL / 2))
        return self._interruption() or Ending("finished")

    def _interruption(self) -> Ending | None:
        records = self._pool.records
        if any(record.exit_request for record in records):
            return Ending("exit")
        stated = [record.parameters for record in records if record.parameters]
        if len({p.siblings for p in stated}) == 1 and len({p.own for p in stated}) > 1:
            return Ending("parameters")
        return None

    def _check(self) -> Ending | None:
        if ending := self._interruption():
            return ending
        if self._serve_debugger():
            return None
        records, now = self._pool.records, self._now()
        if self._doomed_at is None and any(record.is_doomed for record in records):
            self._doomed_at = now
            self._next_probe = now + _FAILURE_PROBE_INTERVAL
        if self._doomed_at is not None:
            winding_up = any(r.is_busy and (r.is_doomed or r.is_reporting) for r in records)
            if now - self._doomed_at > (_TEARDOWN_GRACE if winding_up else _PEER_GRACE):
                return Ending("failure")
        elif deadline := self._passed_deadline(now):
            return Ending("deadline", deadline)
        if self._probed and self._pool.all_answered:
            self._probed = False
            if ending := self._judge_positions(now):
                return ending
        if now >= self._next_probe and not self._probed:
            self._probe(now)
        return None

    def _passed_deadline(self, now: float) -> float | None:
        for record in self._pool.records:
            limit, since = self._clocks.get(record.rank, (None, self._started))
            if record.time_limit is not limit and not self._limits.test_timeout:
                limit, since = self._clocks[record.rank] = record.time_limit, now
            if record.is_busy and now - since > (deadline := self._limits.deadline(limit)):
                return deadline
        return None

    def _probe(self, now: float) -> None:
        doomed, patience = self._doomed_at is not None, self._limits.stall
        self._next_probe = now + (_FAILURE_PROBE_INTERVAL if doomed else self._interval)
        if doomed or patience is not None:
            stood = now - self._standstill_since if self._standstill else -math.inf
            self._pool.probe(detailed=not doomed and stood >= (patience or 0))
            self._probed = True

    def _judge_positions(self, now: float) -> Ending | None:
        living = self._pool.living
        positions = {record.rank: record.position for record in living if record.position}
        if len(positions) < len(living) or not all(p.blocked for p in positions.values()):
            self._standstill = None
            return None
        clocks = [position.clock for position in positions.values()]
        if clocks != self._standstill:
            self._standstill, self._standstill_since = clocks, now
            return None
        if self._doomed_at is not None:
            return Ending("failure")
        if all(position.detailed for position in positions.values()):
            if stuck := deadlock.stuck_operations(positions):
                return Ending("deadlock", stuck=stuck)
            # A long transfer. Details are costly, so do not ask for them again at once.
            self._standstill_since = now
        return None

    def _serve_debugger(self) -> bool:
        """Give one rank the terminal. True while any rank is at a prompt."""
        pool = self._pool
        asking = [record.rank for record in pool.living if record.needs_input]
        last, when = self._prompted
        if asking and (last in asking or self._now() - when > _PROMPT_GRACE):
            rank = last if last in asking else asking[0]
            pool.answer(rank, pool.console.ask(pool.id, rank))
            self._prompted, self._standstill = (rank, self._now()), None
            self._doomed_at = None
        return bool(asking)
