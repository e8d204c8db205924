"""Makes a process into a rank: it joins the world, and gets the parts that watch its tests."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_distparallel.comms import recorder, streams
from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.intercept import Tracker
from pytest_distparallel.comms.journal import Journal
from pytest_distparallel.comms.ledger import Ledger
from pytest_distparallel.comms.listeners import make_tracker
from pytest_distparallel.comms.probe import FINISHED, Responder
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.originals import functools, os, signal
from pytest_distparallel.integrations import benchmark, expecttest, hypothesis, plugins, session_end
from pytest_distparallel.integrations.bookkeepers import leave_books_to_controller
from pytest_distparallel.integrations.couriers import Courier
from pytest_distparallel.integrations.frameworks.join import bring_into_world
from pytest_distparallel.integrations.frameworks.observer import Frameworks
from pytest_distparallel.integrations.timeout import RankTimer
from pytest_distparallel.options import Options
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import join, master_port, terminal
from pytest_distparallel.rank.holds import Holder
from pytest_distparallel.rank.interrupts import Teardowns
from pytest_distparallel.rank.may_die import ExitForReal
from pytest_distparallel.rank.report import Reporter, SessionState, leave_reporting_to_controller
from pytest_distparallel.rank.reset import Reset
from pytest_distparallel.rank.seeds import Seeding
from pytest_distparallel.rank.shutdown import Shutdown
from pytest_distparallel.tools import record
from pytest_distparallel.watch import trigger
from pytest_distparallel.world import World


@dataclass(frozen=True)
class Parts:
    """What the main loop works with."""

    world: World
    ledger: Ledger
    tracker: Tracker
    responder: Responder
    # Only under --dist-vary.
    holder: Holder | None
    reporter: Reporter
    session_state: SessionState
    seeding: Seeding
    # None if the suite makes its own groups.
    reset: Reset | None
    frameworks: Frameworks
    couriers: Mapping[str, Courier]
    snapshots: Callable[[], list[m.Snapshot]]
    # The plugins whose hooks end the session on ranks too.
    finishing: Sequence[object]
    # Logs reach the controller for as long as this is held.
    logs: contextlib.ExitStack


def set_up(
    session: pytest.Session, spec: RankSpec, shutdown: Shutdown, seeded: Collection[str]
) -> Parts:
    config, link, options = session.config, shutdown.link, Options(**spec.options)
    is_checked = spec.checks != "off"

    trigger.arm_on_rank(spec.watcher)
    # First what answers the controller, since any later step can hang or print.
    journal = Journal(link.descriptors.journal, link.send)
    ledger = Ledger(journal, link.send if options.trace else None)
    teardowns, callers = Teardowns(link), Callers()
    responder = Responder(
        link.probes, link.send, ledger, callers, spec.tracking, teardowns, _end_with_host
    )
    finishing = session_end.finishing_on_ranks(config, options.bookkeepers)
    session_state = SessionState(session, link)
    leave_reporting_to_controller(config, Path(spec.basetemp))
    leave_books_to_controller(config, options.bookkeepers)
    logs = terminal.forward(config, link, spec.logs, lambda: responder.phase)
    terminal.welcome_debuggers(link)

    frameworks = bring_into_world(spec)
    world = join.bind_device(spec)
    ask = functools.partial(config.hook.pytest_distparallel_blocked_threads, world=world)
    responder.watch_device(world.device.type, ask)
    seeding = Seeding(config, spec, world.device, seeded)
    # A device that is at work could keep the probe waiting.
    responder.unseeded = lambda: seeding.unseeded(responder.phase == FINISHED)
    join.join(config, spec, world, link.descriptors.store)

    holder = None
    if spec.variation is not None and not spec.is_worker:
        holder = Holder(link, ledger, spec, responder.unseen_waits)
        responder.obey = holder.obey
    home, others = streams.Home.of(spec), [holder] if holder else []
    tracker = make_tracker(ledger, callers, world, spec.tracking, link.send, home, others)
    if is_checked:
        responder.learn_device_waits(world.device)
        tracker.install(master_port.world_store if spec.may_die else None)
    record.watch_with(functools.partial(recorder.watching, is_tracked=is_checked))
    # It takes the state that it finds for the one to go back to.
    reset = Reset(world.device, may_patch=is_checked) if spec.reset_between_tests else None
    if is_checked:
        responder.meshes.install(reset.before_new_mesh if reset else None)

    reporter = Reporter(config, link, ledger)
    snapshots, couriers = expecttest.record_instead_of_writing(), plugins.couriers(config)
    for plugin in (
        reset,
        seeding.streams,
        reporter,
        teardowns,
        hypothesis.SameExamples(spec.seed),
        ExitForReal(shutdown, reporter) if spec.rank in spec.may_die else None,
        benchmark.LateRefusals(),
        RankTimer(link.send, lambda: responder.phase),
    ):
        if plugin is not None:
            private_pytest.register_hooks(config, plugin)
    return Parts(
        world,
        ledger,
        tracker,
        responder,
        holder,
        reporter,
        session_state,
        seeding,
        reset,
        frameworks,
        couriers,
        snapshots,
        finishing,
        logs,
    )


def _end_with_host() -> None:
    """Linux has killed us by now; other systems have not."""
    os.killpg(os.getpgrp(), signal.SIGKILL)
