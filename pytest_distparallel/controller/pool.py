"""The ranks of one world: carries orders to them, and events to the pure step that waits."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.hosts import Hosts, wait_until
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.channel import listen_on
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank.master_port import serve_store
from pytest_distparallel.verdict import holds, waiting
from pytest_distparallel.verdict.explain.timeline import Timeline
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.waiting import Clock, Limits, Run
from pytest_distparallel.wording import describe_exit

SessionNews: TypeAlias = m.JUnitRecord | m.StopRequest


# For the other ranks to fail to start in the same way.
_PEER_PATIENCE = 0.4
# For the host to say whether the ranks have gone on.
_HOST_PATIENCE = 30.0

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
        tell_session: Callable[[SessionNews], None] = lambda _: None,
    ) -> None:
        self._hosts, self._console, self._may_die = hosts, console, may_die
        self._tell_session = tell_session
        self.overwritten: set[str] = set()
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
        # From the ranks that were to leave a fork server behind.
        self.loaded: dict[int, m.Loaded] = {}
        # Those that owe an answer to `probe`.
        self._probed: set[int] = set()
        # Of the latest run, if it is traced.
        self.timeline: Timeline | None = None
        # Whether the host may have the ranks begin more tests.
        self.is_window_open = False
        # What has come of later tests than the present one. Each test's share begins with `WentOn`.
        self._backlog: deque[m.FromRank] = deque()
        hosts.listen(self.id, self._receive)

    def _receive(self, event: m.FromRank) -> None:
        message = event.message
        if isinstance(message, m.WindowClosed):
            self.is_window_open = False
        elif self._backlog or isinstance(message, m.WentOn):
            self._backlog.append(event)
        else:
            self._hear(event)
        # A host that is lost says no more.
        if isinstance(message, m.Exited) and message.status is None:
            self.is_window_open = False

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
            case m.Loaded() as loaded:
                self.loaded[event.rank] = loaded
            case m.Overwrites(path):
                self.overwritten.add(path)
            case m.JUnitRecord() | m.StopRequest() as news:
                self._tell_session(news)
            case message:
                self._events.append(event)
                if isinstance(message, m.Exited):
                    self._exited.add(event.rank)
                elif isinstance(message, m.Position):
                    self._probed.discard(event.rank)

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

    def take_over(self, said: Iterable[m.FromRank]) -> None:
        """Ranks that were started ahead, with all that they have said so far."""
        self._hosts.listen(self.id, self._receive)
        for event in said:
            self._hear(event)

    def try_template(self, spec: RankSpec, patience: float) -> m.Loaded | str:
        """Have one process collect and leave a fork server behind. Else says why it could not."""
        self._hosts.start_ranks(self.id, [spec], 0, False)
        self.wait_until(lambda: self.records[0].start_failure or self._exited, patience)
        # One that has failed still clears away what its collection made.
        self.wait_until(lambda: not self.living, waiting.STACK_PATIENCE)
        record = self.records[0]
        self.end(self.living, kill=True)
        self.close()
        self._console.take()
        if record.start_failure:
            return record.start_failure.details.strip().splitlines()[-1].removeprefix("E ").strip()
        how = describe_exit(record.exited.status) if record.exited else "it took too long"
        return self.loaded.get(0, how)

    def _serve_store(self) -> int:
        """In rank 0's place, since survivors need it to make new groups. Returns its port."""
        self._store = store = serve_store(self._hosts.address, listen_on(self._hosts.address))
        return store.port

    def begin(
        self,
        order: m.Order,
        limits: Limits,
        late: m.Expectation | None = None,
        following: Sequence[m.RunTest] = (),
    ) -> None:
        """Set the ranks to work, with fresh records. `following` makes a window of a test."""
        if not isinstance(order, m.RunTest):
            # A wider fixture ends under the rules of the last test that had it.
            order = replace(order, allow=self.order.allow)
        records = tuple(record.for_next_run() for record in self.records)
        self._run = Run(order, records, limits, self._clock(), late, self._may_die)
        if isinstance(order, m.RunTest) and order.schedule:
            self._run = replace(self._run, holds=holds.Holds(order.run, order.schedule))
        if backlog := self._backlog:
            went_on = backlog.popleft()
            assert went_on.run == order.run, "the ranks have begun another test"
            while backlog and not isinstance(backlog[0].message, m.WentOn):
                self._hear(backlog.popleft())
        elif following:
            assert isinstance(order, m.RunTest)
            self.is_window_open = True
            self._hosts.send(0, m.RunWindow(self.id, self.size, [order, *following]))
        else:
            self._hosts.broadcast(self.size, m.ToRanks(self.id, order))

    @property
    def has_gone_on(self) -> bool:
        """Whether the ranks have passed the present test, and begun the next."""
        return bool(self._backlog)

    @property
    def may_be_ahead(self) -> bool:
        return self.is_window_open or self.has_gone_on

    def extend_window(self, tests: Sequence[m.RunTest]) -> None:
        self._hosts.send(0, m.ExtendWindow(self.id, tests))

    def close_window(self) -> None:
        """Safe in a signal handler. The host's answer comes later."""
        if self.is_window_open:
            self._hosts.send(0, m.CloseWindow(self.id))

    def settle_window(self) -> None:
        """Close it, and hear how far the ranks have got."""
        self.close_window()
        self.wait_until(lambda: not self.is_window_open, _HOST_PATIENCE)
        self.is_window_open = False

    def _await_host(self) -> None:
        """Once the wait for a test has ended: the ranks have gone on, or never will."""
        if all(record.finished for record in self._run.records):
            self.wait_until(lambda: self.has_gone_on or not self.is_window_open, _HOST_PATIENCE)
        if not self.has_gone_on:
            self.settle_window()

    def forget_the_dead(self) -> None:
        """Their deaths have been accounted for, and later runs are for the others."""
        living = self.living
        records = tuple(record for record in self.records if record.rank in living)
        self._run = replace(self._run, records=records, before_signal=None)

    def watch(
        self,
        on_standstill: Callable[[Sequence[RankRecord]], None] = lambda _: None,
        on_teardown: Callable[[Sequence[RankRecord]], None] = lambda _: None,
        is_called_off: Callable[[], bool] = bool,
        in_batches: bool = False,
    ) -> tuple[Run, Ending]:
        """Wait for the run that has begun, for as long as `waiting.step` says."""
        if in_batches and self.is_window_open and not self.has_gone_on:
            self._hosts.let_news_gather()
        try:
            return self._watch(on_standstill, on_teardown, is_called_off)
        finally:
            # After Ctrl-C too, or a rank would be held in its teardown.
            if self._run.holds:
                self._carry_out(*holds.lift(self._run.holds, self.living))

    def _watch(
        self,
        on_standstill: Callable[[Sequence[RankRecord]], None],
        on_teardown: Callable[[Sequence[RankRecord]], None],
        is_called_off: Callable[[], bool],
    ) -> tuple[Run, Ending]:
        hosts = self._hosts
        while not self.has_gone_on:
            if is_called_off():
                self._run = waiting.call_off(self._run)
            step = waiting.step(self._run, events := self._take_events(), hosts.now())
            self._run = run = step.run
            if run.holds:
                self._carry_out(*holds.step(run.holds, events, run.records, run.clock.elapsed))
                run = self._run
            if run.ending and self.is_window_open:
                self._await_host()
                # They may have passed just as their time ran out.
                if self.has_gone_on:
                    break
            if step.is_over:
                assert run.ending is not None
                return run, run.ending
            self.tell(step.probe, m.Probe(step.detailed))
            self._dump_stacks(step.dump_stacks)
            if step.notice:
                on_standstill(step.notice)
            if step.slow_teardowns:
                on_teardown(step.slow_teardowns)
            if step.prompt is not None:
                self._prompt(step.prompt)
            hosts.poll(run.clock.wake_at - hosts.now())
        self._run = replace(self.run, ending=(passed := Ending("finished")), before_signal=None)
        return self._run, passed

    def _carry_out(self, state: holds.Holds, orders: holds.Orders) -> None:
        self._run = replace(self._run, holds=state)
        for rank, order in orders:
            self.tell([rank], order)

    def probe(self, ranks: Collection[int]) -> None:
        """Outside `watch`. A rank that has not answered since the last time has no position."""
        silent, asked = self._probed & set(ranks), set(ranks) - self._probed
        self._change(silent, position=None)
        self._probed |= asked
        self.tell(asked, m.Probe(detailed=True))

    def forget_positions(self, ranks: Collection[int]) -> None:
        self._change(ranks, position=None)

    def serve_debuggers(self) -> bool:
        """Outside `watch`. Whether one of them holds a rank."""
        if asking := [r.rank for r in self.records if r.needs_input and not r.exited]:
            self._change(asking[:1], needs_input=False)
            self._prompt(asking[0])
        return bool(asking) or any(r.paused_threads and not r.exited for r in self.records)

    def _prompt(self, rank: int) -> None:
        self.tell([rank], m.Input(self._console.ask(self.id, rank)))

    def _change(self, ranks: Collection[int], **fields: Any) -> None:
        records = (replace(r, **fields) if r.rank in ranks else r for r in self.records)
        self._run = replace(self.run, records=tuple(records))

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
