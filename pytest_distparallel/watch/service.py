"""The watcher of a pytest run, in a process of its own.

The pytest process is inside a test meanwhile. A thread there would be in the way of tests that
fork, and would stand still with a test that holds the GIL.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Mapping
from typing import Any

from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.messages import Goodbye, Ready
from pytest_distparallel.protocol.watching import Settle, Stuck, Terms
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.watch.watcher import LAUNCHER_GRACE, TICK, Watcher, stop_listening

# It does nothing to a process that has no handler for it.
INTERRUPT = signal.SIGURG
_IDLE_TICK = 1.0
# After so many interrupts the test may never end, and the user is shown the report.
_MOST_INTERRUPTS = 4


def main(listening: int, control: int, pytests: int, narrator: Mapping[str, Any]) -> None:
    listener = socket.socket(fileno=listening)
    watcher = Watcher(listener, Narrator(**narrator), _say)
    with contextlib.suppress(EOFError):
        _serve(watcher, Channel.from_descriptor(control), pytests)
    stop_listening(listener)
    os._exit(0)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"\ndistparallel: {text}\n".encode(errors="backslashreplace"))


def _serve(watcher: Watcher, channel: Channel, pytests: int) -> None:
    watcher.also_wake_for(channel)
    channel.send(Ready())
    terms, interrupts = Terms(), 0
    # A fork of the pytest process may keep the channel open.
    while lifetime.is_running(pytests):
        watcher.wait(TICK if watcher.is_watching or watcher.ended_at is not None else _IDLE_TICK)
        for order in channel.read(block=False):
            match order:
                case Terms():
                    watcher.begin(terms := order)
                case Settle(has_failed, is_last):
                    channel.send(watcher.settle(has_failed, is_last))
                    interrupts = 0
                case Goodbye():
                    return
        watcher.act()
        waited = 0 if watcher.ended_at is None else watcher.now - watcher.ended_at
        if waited > LAUNCHER_GRACE * (interrupts + 1):
            interrupts += 1
            _interrupt(watcher, channel, terms, interrupts)


def _interrupt(watcher: Watcher, channel: Channel, terms: Terms, turn: int) -> None:
    """More than once, as a test's `finally` may wait too."""
    watcher.end_the_tests_worlds()
    watcher.end_launchers(signal.SIGTERM if turn == 1 else signal.SIGKILL)
    if turn == 1:
        channel.send(Stuck())
    if terms.owner:
        lifetime.signal_main_thread(terms.owner, INTERRUPT)
    if turn == _MOST_INTERRUPTS:
        found = "\n\n".join(report.text for report in watcher.reports)
        _say(f"{terms.name} does not end, though its processes were ended for this:\n{found}")
