"""Answers "where are you?" from a thread, while the test may be blocked."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType

from pytest_distparallel.internals import of_torch
from pytest_distparallel.rank import threads
from pytest_distparallel.rank.comms.breaking_off import break_off_waits
from pytest_distparallel.rank.comms.ledger import Call, Ledger
from pytest_distparallel.rank.link import Link
from pytest_distparallel.wire import lifetime
from pytest_distparallel.wire.frames import stack_of
from pytest_distparallel.wire.messages import Position, Probe

FINISHED = "finished"


class Responder:
    def __init__(self, link: Link, ledger: Ledger, asynchronous: bool) -> None:
        self._link, self._ledger, self._asynchronous = link, ledger, asynchronous
        self._main = threading.get_ident()
        self.phase = "start-up"
        # Given the threads worth asking about, those that wait for the device.
        self.find_blocked: Callable[[Iterable[int]], Iterable[int]] = lambda _: ()
        threading.Thread(target=self._serve, name=threads.PROBE_THREAD_NAME, daemon=True).start()

    def _serve(self) -> None:
        try:
            while True:
                probe = self._link.probes.receive()
                if isinstance(probe, Probe):
                    self._link.send(self._position(probe.detailed))
                else:
                    break_off_waits()
        except EOFError:
            # The host has gone. Linux has killed us by now; other systems have not.
            lifetime.send_signal(-os.getpgrp())

    def _position(self, detailed: bool) -> Position:
        ledger = self._ledger
        with ledger.lock:
            clock, phase = ledger.clock, self.phase
            # The main thread comes first, so that reports speak of its wait.
            frames = threads.innermost_frames()
            frames = dict(sorted(frames.items(), key=lambda f: f[0] != self._main))
            del frames[threading.get_ident()]
            on_device = self._waiting_for_device(frames)
            needs = {i: self._needs(i, frame, i in on_device) for i, frame in frames.items()}
            waits = [[call.operation.issued for call in calls] for calls in needs.values() if calls]
            idle = [ident for ident, calls in needs.items() if not calls]
            blocked = all(self._cannot_act(ident, frames[ident], bool(waits)) for ident in idle)
            blocked &= not _alarm_is_set()
            if not detailed:
                return Position(clock, phase, blocked)
            return Position(
                clock,
                phase,
                blocked,
                waits,
                detailed=True,
                synchronizing=self._main in on_device,
                frames=stack_of(frames[self._main]),
                tally=ledger.tally(),
                operations=list(ledger.operations),
                queued=[(call.operation.issued, clock) for call, clock in ledger.queued],
            )

    def _needs(self, ident: int, frame: FrameType, on_device: bool) -> Sequence[Call]:
        """The calls that must complete before a thread can go on; none if it might anyway."""
        ledger = self._ledger
        if ident in ledger.waits:
            calls = ledger.waits.get(ident) or []
        elif on_device:
            calls = [call for call, _ in ledger.queued]
            # The device's own synchronize, unlike a stream's or an event's, waits for everything.
            if _is_synchronize(frame) and "self" not in frame.f_code.co_varnames:
                calls += [call for call in ledger.unwaited.values() if call.streamed]
        elif self._asynchronous:
            calls = []
        else:
            # C++ code, such as DDP's, waits without our seeing it, before it returns.
            here = (frame.f_code, frame.f_lasti)
            calls = [call for call in ledger.unwaited.values() if here in call.origins]
        # Device drivers spin while they wait; on CPU a thread that is waiting sleeps.
        if not calls or not (self._asynchronous or threads.is_asleep(ident)):
            return []
        return [] if any(map(ledger.is_timed, calls)) else calls

    def _cannot_act(self, ident: int, frame: FrameType, others_wait: bool) -> bool:
        parked = threads.is_parked(frame) and threads.is_asleep(ident)
        if ident != self._main:
            return parked
        # On an accelerator the backward pass runs on another thread, which may be the one waiting.
        in_backward = self._asynchronous and of_torch.is_backward(frame)
        return self.phase == FINISHED or (others_wait and (parked or in_backward))

    def _waiting_for_device(self, frames: dict[int, FrameType]) -> set[int]:
        """The threads that wait for the device, outside any call that we track."""
        ledger = self._ledger
        if not self._asynchronous or not (ledger.queued or ledger.unwaited):
            return set()
        found = {ident for ident, frame in frames.items() if _is_synchronize(frame)}
        blocked = set(self.find_blocked(frames.keys() - found - ledger.waits.keys()))
        if blocked - frames.keys():
            # Autograd's thread has no Python frame, and its wait is that of whoever it works for.
            found |= {ident for ident, frame in frames.items() if of_torch.is_backward(frame)}
        return found | blocked


def _is_synchronize(frame: FrameType) -> bool:
    return frame.f_code.co_name == "synchronize"


def _alarm_is_set() -> bool:
    return signal.getitimer(signal.ITIMER_REAL)[0] > 0
