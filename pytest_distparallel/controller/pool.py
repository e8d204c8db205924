"""The ranks of one world: carries orders to them, and events to the pure step that waits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.hosts import Hosts, wait_until
from pytest_distparallel.verdict import waiting
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.timeline import Timeline
from pytest_distparallel.verdict.waiting import Clock, Limits, Run
from pytest_distparallel.wire import messages as m
from pytest_distparallel.wire.codec import Message
from pytest_distparallel.wire.ports import listen_on
from pytest_distparallel.wire.specs import RankSpec

# For the other ranks to fail to start in the same way.
_PEER_PATIENCE = 0.4

_pool_ids = itertools.count(1)
_run_ids = itertools.count(1)


def new_run_id() -> int:
    return next(_run_ids)


class Pool:
    def __init__(
        self,
        hosts: Hosts,
        console: Console,
        size: int,
        limits: Limits,
        may_die: frozenset[int] = frozenset(),
    ) -> None:
        self._hosts, self._console, self._may_die = hosts, console, may_die
        # The world's store, if this process serves it.
        self._store: object = None
        # The tests that have run on these ranks.
        self.tests: list[str] = []
        self.id, self.size = next(_pool_ids), size
        # The collectors whose fixtures may be set up on the ranks, outermost first.
        self.scopes: Sequence[object] = ()
        self._run = Run(m.Order(0), tuple(map(RankRecord, range(size))), limits, self._clock())
        self._events: list[m.FromRank] = []
        # Of each rank whose process was created.
        self._ports: dict[int, int] = {}
        self._exited: set[int] = set()
        # Why ranks left no fork server behind.
        self.unforkable: dict[int, str] = {}
        # Of the latest run, if it is traced.
        self.timeline: Timeline | None = None
        hosts.listen(self.id, self._hear)

    def _hear(self, event: m.FromRank) -> None:
        match event.message:
            case m.Output() as output:
                self._console.hear(self.id, event.rank, output)
            case m.Logged() as logged:
                self._console.log(event.rank, logged)
            case m.Shown(text):
                self._console.show(event.rank, "stdout", text)
            case m.Started(port=port):
                self._ports[event.rank] = port
            case m.SpanBegan() | m.SpanEnded() as span:
                if self.timeline and event.run == self.order.run:
                    self.timeline.hear(event.rank, span)
            case m.Unforkable(reason):
                self.unforkable[event.rank] = reason
            case message:
                self._events.append(event)
                if isinstance(message, m.Exited):
                    self._exited.add(event.rank)

    def _take_events(self) -> list[m.FromRank]:
        events, self._events = self._events, []
        return events

    def _clock(self) -> Clock:
        return Clock(now := self._hosts.now(), now)

    @property
    def order(self) -> m.Order:
        return self._run.order

    @property
    def records(self) -> Sequence[RankRecord]:
        return self.run.records

    @property
    def run(self) -> Run:
        """The latest, with all that has been heard since it ended."""
        if self._events:
            self._run = waiting.hear(self._run, self._take_events(), self._run.clock)
        return self._run

    @property
    def living(self) -> set[int]:
        return self._ports.keys() - self._exited

    def start(self, specs: Sequence[RankSpec], patience: float) -> bool:
        """If the ranks do not all come up, their records say why."""

        def failed() -> bool:
            return any(record.start_failure or record.exited for record in self.records)

        def starting() -> list[int]:
            return [r.rank for r in self.records if not (r.ready or r.start_failure or r.exited)]

        hosts, stream = self._hosts, self._console.streaming
        # Rank 0's host picks the store's port, which other hosts must then be told.
        first = [spec for spec in specs if hosts.share_host(spec.rank, 0)]
        hosts.start_ranks(self.id, first, self._serve_store() if 0 in self._may_die else 0, stream)
        if len(first) < len(specs):
            self.wait_until(lambda: 0 in self._ports or failed(), patience)
            if 0 in self._ports:
                hosts.start_ranks(self.id, specs[len(first) :], self._ports[0], stream)
        self.wait_until(lambda: failed() or not starting(), patience)
        if failed():
            self.wait_until(lambda: not starting(), _PEER_PATIENCE)
            return False
        if silent := self.living.intersection(starting()):
            self._dump_stacks(silent)
            self.wait_until(
                lambda: all(r.stack or r.exited for r in self.records if r.rank in silent),
                waiting.STACK_PATIENCE,
            )
        return not failed() and not starting()

    def _serve_store(self) -> int:
        """In rank 0's place, since survivors need it to make new groups. Returns its port."""
        from pytest_distparallel.rank.master_port import serve_store

        self._store = store = serve_store(self._hosts.address, listen_on(self._hosts.address))
        return store.port

    def begin(self, order: m.Order, limits: Limits, late: m.Expectation | None = None) -> None:
        """Set the ranks to work, with fresh records."""
        records = tuple(record.for_next_run() for record in self.records)
        self._run = Run(order, records, limits, self._clock(), late, self._may_die)
        self._hosts.broadcast(self.size, m.ToRanks(self.id, order))

    def forget_the_dead(self) -> None:
        """Their deaths have been accounted for, and later runs are for the others."""
        living = self.living
        records = tuple(record for record in self.records if record.rank in living)
        self._run = replace(self._run, records=records, before_signal=None)

    def watch(
        self, on_standstill: Callable[[Sequence[RankRecord]], None] = lambda _: None
    ) -> tuple[Run, Ending]:
        """Wait for the run that has begun, for as long as `waiting.step` says."""
        hosts = self._hosts
        while True:
            step = waiting.step(self._run, self._take_events(), hosts.now())
            self._run = run = step.run
            if step.is_over:
                assert run.ending is not None
                return run, run.ending
            self.tell(step.probe, m.Probe(step.detailed))
            self._dump_stacks(step.dump_stacks)
            if step.notice:
                on_standstill(step.notice)
            if step.prompt is not None:
                self.tell([step.prompt], m.Input(self._console.ask(self.id, step.prompt)))
            hosts.poll(run.clock.wake_at - hosts.now())

    def wait_until(self, done: Callable[[], object], seconds: float) -> None:
        wait_until(self._hosts, done, seconds)

    def tell(self, ranks: Iterable[int], message: Message) -> None:
        for rank in ranks:
            self._hosts.send(rank, m.ToRanks(self.id, message, rank))

    def end(self, ranks: Iterable[int], *, kill: bool) -> None:
        for rank in ranks:
            self._hosts.send(rank, m.EndRank(self.id, rank, kill))

    def close(self) -> None:
        self._hosts.listen(self.id, None)
        self._store = None

    def _dump_stacks(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._hosts.send(rank, m.DumpStack(self.id, rank))
