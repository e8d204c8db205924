"""A rank's part in --dist-vary's schedule: it stops where it is to lag, and says where it waits.

The controller decides when it goes on, in verdict/holds.py.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import pytest

from pytest_distparallel.comms import callers, threads
from pytest_distparallel.comms.describe import Buffers
from pytest_distparallel.comms.events import Listener
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.originals import os, threading, time
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.rank.file_uses import FileUses
from pytest_distparallel.rank.link import Link
from pytest_distparallel.sim.loading import loaded_type
from pytest_distparallel.verdict.holds import LONGEST_HOLD

# For how long one `Watch` keeps the thread that answers probes, and its first pause between looks.
_WATCH, _FIRST_PAUSE = 0.02, 0.0002
# With no call seen, every wait passes for sleep, so patience with it must run out sooner.
_BLIND_HASTE = 5
# A member of these need not wait for all the others.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Holder(Listener):
    def __init__(
        self,
        link: Link,
        ledger: Ledger,
        spec: RankSpec,
        unseen_waits: Callable[[], Sequence[Call]],
    ) -> None:
        self._link, self._ledger, self._spec = link, ledger, spec
        self._unseen_waits, self._main = unseen_waits, threading.get_ident()
        self._files = FileUses(self._use_file)
        # Not an Event, in which a probe would take the thread for one that cannot act.
        self._gate = threading.Lock()
        self._gate.acquire()
        self._resume = m.Resume(0)
        self._run = self._lifted_run = 0
        self._is_held = False
        self._reset(None)
        if loaded_type() and spec.size > 1:
            # Each kernel behind a call would first wait 100 ms for the rank that is held.
            os.environ.setdefault("SIM_LAUNCH_GRACE_MS", "1")

    def _reset(self, schedule: m.Schedule | None) -> None:
        self._schedule, self._stretch, self._shortest_timeout = schedule, 0, math.inf
        # The ids of calls that need no other rank any more.
        self._complete: set[int] = set()
        # By thread, the call that it is handing to the backend.
        self._launching: dict[int, Call] = {}
        # How often the test has found each call incomplete in this stretch.
        self._polls: Counter[Call] = Counter()
        # By place in the code: the holds that ended for lack of patience, and those to leave out.
        self._in_vain: Counter[Hashable] = Counter()
        self._to_skip: Counter[Hashable] = Counter()

    def begin(self, order: m.RunTest, item: pytest.Item) -> None:
        self._reset(order.schedule)
        self._run = order.run
        if order.schedule:
            self._files.begin(only_changes=order.schedule.kind == "together")
        if self._lags():
            file, line, name = item.reportinfo()
            self._hold(None, Frame(str(file), (line or 0) + 1, name))

    def work_ended(self, is_clean: bool) -> None:
        self._schedule = None
        self._files.end()

    def call_recorded(self, call: Call, buffers: Buffers) -> None:
        self._launching[threading.get_ident()] = call
        with private_torch.unobserved():
            self.timeout_given(call.timeout())

    def call_launched(self, call: Call, buffers: Buffers) -> None:
        self._launching.pop(threading.get_ident(), None)

    def calls_polled(self, calls: Sequence[Call]) -> None:
        if self._schedule and threading.get_ident() == self._main:
            self._polls.update(calls)

    def timeout_given(self, seconds: float | None) -> None:
        if seconds and seconds < self._shortest_timeout and self._is_in_a_schedule():
            self._shortest_timeout = seconds
            self._link.send(m.ShortestTimeout(seconds))

    def peers_freed(self, by: Operation) -> None:
        if self._may_stop():
            self._next_stretch()
            if self._lags():
                self._hold(tuple(by.callers), by.site, after=by)

    def _use_file(self, verb: m.FileVerb, path: str, site: Frame) -> None:
        if not (self._schedule and self._is_in_a_schedule()):
            return
        use = m.FileUse(verb, path, site, self._stretch, self._ledger.tally())
        if self._schedule.kind != "together":
            self._link.send(use)
        elif self._may_stop():
            self._hold(site, site, before=use)

    def _next_stretch(self) -> None:
        self._stretch += 1
        self._polls = Counter()
        self._files.next_stretch()

    def _is_in_a_schedule(self) -> bool:
        return self._schedule is not None and not self._link.is_in_child

    def _lags(self) -> bool:
        return self._schedule is not None and self._spec.rank in self._schedule.order[1:]

    def _may_stop(self) -> bool:
        """Only the test's own thread does, and not inside a call that counts as made already."""
        is_in_a_call = threading.get_ident() in self._ledger.awaited
        is_tests = callers.acting_for() == self._main
        return self._is_in_a_schedule() and is_tests and not (is_in_a_call or self._is_held)

    def _hold(
        self,
        place: Hashable,
        site: Frame | None,
        after: Operation | None = None,
        before: m.FileUse | None = None,
    ) -> None:
        __tracebackhide__ = True
        if self._to_skip[place]:
            self._to_skip[place] -= 1
            return
        self._gate.acquire(blocking=False)
        # Only now, or the word that ends the schedule could be lost with the gate's last opening.
        if self._lifted_run == self._run or self._ledger.refuses_calls:
            return
        self._is_held, is_resumed = True, False
        try:
            self._link.send(m.Held(self._stretch, self._position(()), site, after, before))
            # The controller may be suspended.
            is_resumed = self._gate.acquire(timeout=10 * LONGEST_HOLD)
        finally:
            self._is_held = False
            if not is_resumed:
                self._lifted_run = self._run
        if is_resumed and self._resume.was_in_vain:
            # A test that polls in a loop must not pay for each turn of it.
            self._to_skip[place] = 4 ** self._in_vain[place] - 1
            self._in_vain[place] += 1
        elif is_resumed and threading.get_ident() == self._main:
            self._files.look_for_writes_to(self._resume.files)

    def obey(self, word: Message) -> None:
        """On the thread that answers probes."""
        if isinstance(word, m.Watch):
            self._link.send(self._watch(word))
        elif isinstance(word, m.Resume):
            if word.is_last:
                self._lifted_run = word.run
            if word.run == self._run:
                self._complete.update(word.complete)
                self._resume, self._is_held = word, False
                if self._gate.locked():
                    self._gate.release()

    def _watch(self, word: m.Watch) -> m.Watched:
        """Returns as soon as the test waits for a call that is not known to complete."""
        started, worked, pause = time.monotonic(), _work_of_other_threads(), _FIRST_PAUSE
        position = None
        while time.monotonic() - started < _WATCH:
            # The word can overtake the order for its run.
            if word.run == self._run:
                self._complete.update(word.complete)
                if self._is_held or not self._schedule or (position := self._look()):
                    return m.Watched(word.run, position, 0, _work_of_other_threads() - worked)
            time.sleep(pause)
            pause *= 1.5
        slept = _WATCH * threads.are_others_asleep()
        slept *= _BLIND_HASTE if self._spec.checks == "off" else 1
        return m.Watched(word.run, None, slept, _work_of_other_threads() - worked)

    def _look(self) -> m.Position | None:
        ledger, clock = self._ledger, self._ledger.clock
        calls = [c for c in self._awaited() if c.operation.issued not in self._complete]
        if not calls or (any(map(self._may_end_alone, calls)) and not threads.are_others_asleep()):
            return None
        position = self._position(calls)
        return position if ledger.clock == clock else None

    def _awaited(self) -> Sequence[Call]:
        """The calls without which the test's own thread cannot go on."""
        ledger = self._ledger
        for thread in callers.working_for(self._main):
            calls = ledger.awaited.get(thread, ())
            if any(call.operation.lane == lanes.FUTURE for call in calls):
                return [call for behind in list(ledger.futures.values()) for call in behind]
            is_timed = ledger.waits.get(thread, ()) is None
            is_launching = self._launching.get(thread) in calls
            if needed := [call for call in calls if is_timed or is_launching or _blocks_host(call)]:
                return needed
        return self._unseen_waits() or self._awaited_by_other_means()

    def _awaited_by_other_means(self) -> Sequence[Call]:
        """A test that polls, or waits for a thread or a callback, often does so with a limit."""
        ledger = self._ledger
        if not threads.places()[self._main].is_waiting:
            return [call for call, times in list(self._polls.items()) if times > 1]
        with ledger.lock:
            waits = [*list(ledger.awaited.values()), *ledger.futures.values()]
            return [*(call for calls in waits for call in calls), *ledger.unwaited.values()]

    def _may_end_alone(self, call: Call) -> bool:
        """Whether the counts could show it as stuck while it is only under way."""
        operation = call.operation
        # A backend may connect on first use, and else returns at once.
        is_launching = call in list(self._launching.values())
        is_partial = operation.name in _ROOTED and len(operation.members) > 2
        is_unseen = operation.lane == lanes.STORE or lanes.is_creation(operation.lane)
        return is_launching or is_partial or is_unseen

    def _position(self, awaited: Sequence[Call]) -> m.Position:
        """With only the calls that the controller has yet to find complete."""
        ledger, complete = self._ledger, self._complete
        with ledger.lock:
            calls = [each for each in ledger.operations if each.issued not in complete]
            return m.Position(
                ledger.clock,
                "",
                blocked=bool(awaited),
                waits=[[call.operation.issued for call in awaited]],
                tally=ledger.tally(),
                operations=calls + [c.operation for c in awaited if not c.operation.number],
                queued=[
                    (call.operation.issued, clock)
                    for call, clock in ledger.queued
                    if call.operation.issued not in complete
                ],
                keys=None if ledger.keys is None else list(ledger.keys),
            )


def _blocks_host(call: Call) -> bool:
    """On a device a wait returns at once, but for a barrier's."""
    return not call.slot.is_on_device or call.operation.name == "barrier"


def _work_of_other_threads() -> float:
    return time.process_time() - time.thread_time()
