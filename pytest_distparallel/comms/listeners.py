"""Gives a tracker the listeners that a run needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.events import Listener
from pytest_distparallel.comms.intercept import Tracker
from pytest_distparallel.comms.ledger import Ledger
from pytest_distparallel.comms.race_reports import RaceReports
from pytest_distparallel.comms.races import PendingCalls
from pytest_distparallel.comms.streams import Home, StreamChecks
from pytest_distparallel.comms.thread_order import ThreadOrder
from pytest_distparallel.comms.trace import ReducerWaits
from pytest_distparallel.compat.originals import os
from pytest_distparallel.protocol.messages import Finding
from pytest_distparallel.protocol.specs import Tracking
from pytest_distparallel.sim.loading import loaded_type
from pytest_distparallel.world import World


def make_tracker(
    ledger: Ledger,
    callers: Callers,
    world: World,
    tracking: Tracking,
    send: Callable[[Finding], None],
    home: Home | None,
    others: Sequence[Listener],
) -> Tracker:
    races, is_strict = RaceReports(send), tracking.checks == "all"
    listeners: list[Listener] = [races]
    if loaded_type() and StreamChecks.taken_in != os.getpid():
        listeners.append(StreamChecks(races.tell, is_strict, home))
    if is_strict:
        listeners.append(ThreadOrder(ledger, races.tell))
    listeners += others
    if ledger.is_traced:
        listeners.append(ReducerWaits(ledger))
    return Tracker(ledger, callers, world, tracking, PendingCalls(races.tell, is_strict), listeners)
