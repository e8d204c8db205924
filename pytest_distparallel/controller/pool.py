"""The ranks of one world, from their start to their end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.hosts import Hosts
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.wording import describe_exit, name_ranks
from pytest_distparallel.wire import messages as m
from pytest_distparallel.wire.codec import Message
from pytest_distparallel.wire.specs import RankSpec

_ANSWER_PATIENCE = 0.75
_STACK_PATIENCE = 3.0
_INTERRUPT_PATIENCE = 0.4
_KILL_PATIENCE = 10.0

_numbers = itertools.count(1)


@dataclass(eq=False)
class Pool:
    hosts: Hosts
    console: Console
    size: int

    def __post_init__(self) -> None:
        self.id = next(_numbers)
        self.records = [RankRecord(rank) for rank in range(self.size)]
        # The collectors whose fixtures may be set up on the ranks, outermost first.
        self.scopes: Sequence[object] = ()
        self._unanswered: set[int] = set()
        self._ports: dict[int, int] = {}
        self._idle = True
        self._signalled = False
        self.hosts.listen(self.id, self._hear)

    def _hear(self, rank: int, message: Message) -> None:
        if isinstance(message, m.Output):
            self.console.hear(self.id, rank, message)
            return
        if isinstance(message, m.Started):
            self._ports[rank] = message.port
        elif isinstance(message, m.Position | m.Exited):
            self._unanswered.discard(rank)
        # The signal for a stack can wake a rank. The report is of where the ranks were before it.
        if not self._signalled or isinstance(message, m.Stack | m.Exited):
            self.records[rank].hear(message)

    def start(self, specs: Sequence[RankSpec], patience: float) -> bool:
        def failed() -> bool:
            return any(record.start_failure or record.exited for record in self.records)

        hosts, stream = self.hosts, self.console.streaming
        # Rank 0's host picks the store's port, which other hosts must then be told.
        first = [spec for spec in specs if hosts.share_host(spec.rank, 0)]
        hosts.start_ranks(self.id, first, 0, stream)
        if len(first) < len(specs):
            hosts.wait_until(lambda: 0 in self._ports or failed(), patience)
            if 0 in self._ports:
                hosts.start_ranks(self.id, specs[len(first) :], self._ports[0], stream)
        hosts.wait_until(lambda: failed() or all(r.ready for r in self.records), patience)
        return not failed() and all(record.ready for record in self.records)

    def begin(self, order: Message) -> None:
        """Set every rank to work, with fresh records."""
        self.records = [RankRecord(r.rank, ready=True, exited=r.exited) for r in self.records]
        self._idle = False
        self._send(order)

    def _send(self, message: Message) -> None:
        self.hosts.broadcast(self.size, m.ToRanks(self.id, message))

    def answer(self, rank: int, line: str) -> None:
        self.records[rank].needs_input = False
        self.hosts.send(rank, m.ToRanks(self.id, m.Input(line), rank))

    @property
    def living(self) -> list[RankRecord]:
        return [r for r in self.records if r.exited is None and r.rank in self._ports]

    @property
    def all_answered(self) -> bool:
        return not self._unanswered

    def probe(self, detailed: bool) -> None:
        """Ask every rank where it is, except those that still owe an answer."""
        for record in self.living:
            record.position = None
            if record.rank not in self._unanswered:
                self._unanswered.add(record.rank)
                self.hosts.send(record.rank, m.ToRanks(self.id, m.Probe(detailed), record.rank))

    def locate(self) -> None:
        """Find out in detail where every rank is, by a signal if it does not answer."""
        for _ in range(2):  # An answer that was already on its way may lack the details.
            if all(record.position and record.position.detailed for record in self.living):
                break
            self.probe(detailed=True)
            if not self.hosts.wait_until(lambda: self.all_answered, _ANSWER_PATIENCE):
                break
        self._dump_stacks([r for r in self.living if not (r.position and r.position.detailed)])

    def locate_start_failure(self) -> None:
        def all_accounted_for() -> bool:
            return all(r.ready or r.start_failure or r.exited for r in self.records)

        if any(record.start_failure or record.exited for record in self.records):
            # The others may be about to fail in the same way.
            self.hosts.wait_until(all_accounted_for, _INTERRUPT_PATIENCE)
        else:
            self._dump_stacks([record for record in self.living if not record.ready])

    def _dump_stacks(self, silent: list[RankRecord]) -> None:
        self._signalled = bool(silent)
        for record in silent:
            self.hosts.send(record.rank, m.DumpStack(self.id, record.rank))
        self.hosts.wait_until(lambda: all(r.stack or r.exited for r in silent), _STACK_PATIENCE)

    def retire(self, patience: float) -> list[str]:
        """End the ranks, giving them a chance to tear down. Returns what went wrong."""
        idle = [r for r in self.living if r.ready and (self._idle or r.finished or r.exit_request)]
        busy = [record for record in self.living if record not in idle]
        self._send(m.Stop())
        for record in busy:
            self.hosts.send(record.rank, m.EndRank(self.id, record.rank, kill=not record.ready))
        self._kill_after(busy, _INTERRUPT_PATIENCE)
        overdue = self._kill_after(idle, patience)
        self.hosts.wait_until(lambda: not self.living, _KILL_PATIENCE)
        self.hosts.listen(self.id, None)
        problems = [
            f"rank {record.rank} died while shutting down: {describe_exit(record.exited.status)}"
            for record in idle
            if not busy and record.rank not in overdue and record.exited and record.exited.status
        ]
        # A rank that was merely slow to give its memory back still ends with status 0.
        if killed := [r.rank for r in idle if r.rank in overdue and not _left_cleanly(r)]:
            problems.append(
                f"{name_ranks(killed)} did not shut down within {patience:g} s and had to be "
                "killed: look for a non-daemon thread, an atexit handler or a stuck teardown"
            )
        return problems

    def _kill_after(self, records: list[RankRecord], patience: float) -> list[int]:
        self.hosts.wait_until(lambda: all(record.exited for record in records), patience)
        overdue = [record.rank for record in records if record.exited is None]
        for rank in overdue:
            self.hosts.send(rank, m.EndRank(self.id, rank, kill=True))
        return overdue


def _left_cleanly(record: RankRecord) -> bool:
    return record.exited is not None and record.exited.status == 0
