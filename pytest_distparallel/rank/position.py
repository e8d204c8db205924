"""Answers "where are you?" from a thread, while the test may be blocked."""

from __future__ import annotations

import linecache
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from types import FrameType

from pytest_distparallel import lifetime
from pytest_distparallel.frames import stack_of
from pytest_distparallel.internals import of_torch
from pytest_distparallel.messages import Position, Probe
from pytest_distparallel.rank import threads
from pytest_distparallel.rank.ledger import Call, Ledger
from pytest_distparallel.rank.link import Link

FINISHED = "finished"

# Calls that make the host wait for the device. They are C functions, so only the line shows them.
_SYNCHRONIZING = re.compile(
    r"\.(synchronize|item|tolist|cpu|numpy|equal|allclose|nonzero|all|any|to)\("
)


class Responder:
    def __init__(self, link: Link, ledger: Ledger, asynchronous: bool) -> None:
        self._link, self._ledger, self._asynchronous = link, ledger, asynchronous
        self._main = threading.get_ident()
        self.phase = "start-up"
        threading.Thread(target=self._serve, name=threads.PROBE_THREAD_NAME, daemon=True).start()

    def _serve(self) -> None:
        try:
            while True:
                probe = self._link.probes.receive()
                self._link.send(self._position(isinstance(probe, Probe) and probe.detailed))
        except EOFError:
            # The host has gone. Linux has killed us by now; other systems have not.
            lifetime.send_signal(-os.getpgrp())

    def _position(self, detailed: bool) -> Position:
        ledger = self._ledger
        with ledger.lock:
            clock, phase = ledger.clock, self.phase
            # The main thread comes first, so that reports speak of its wait.
            frames = dict(sorted(sys._current_frames().items(), key=lambda f: f[0] != self._main))
            del frames[threading.get_ident()]
            needs = {ident: self._needs(ident, frame) for ident, frame in frames.items()}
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
                synchronizing=self._is_synchronizing(frames[self._main]),
                frames=stack_of(frames[self._main]),
                tally=ledger.tally(),
                operations=list(ledger.operations),
                queued=[(call.operation.issued, clock) for call, clock in ledger.queued],
                broken=ledger.broken,
            )

    def _needs(self, ident: int, frame: FrameType) -> Sequence[Call]:
        """The calls that must complete before a thread can go on; none if it might anyway."""
        ledger = self._ledger
        if ident in ledger.waits:
            calls = ledger.waits.get(ident) or []
        elif self._is_synchronizing(frame):
            calls = [call for call, _ in ledger.queued]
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
        in_backward = self._asynchronous and frame.f_code.co_name == of_torch.BACKWARD_FUNCTION
        return self.phase == FINISHED or (others_wait and (parked or in_backward))

    def _is_synchronizing(self, frame: FrameType) -> bool:
        if not self._asynchronous:
            return False
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        module = frame.f_globals.get("__name__", "")
        return (
            frame.f_code.co_name == "synchronize"
            or module.startswith(("torch.testing._comparison", "torch._tensor_str"))
            or (bool(_SYNCHRONIZING.search(line)) and "sleep" not in line)
        )


def _alarm_is_set() -> bool:
    return signal.getitimer(signal.ITIMER_REAL)[0] > 0
