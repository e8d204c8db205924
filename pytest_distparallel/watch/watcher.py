"""Hears watched processes, sorts them into worlds, and ends those that are deadlocked.

It listens on a Unix socket in a folder that only its user can enter.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import selectors
import shutil
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_distparallel.comms.journal import read_journal, scratch_file
from pytest_distparallel.comms.trace_files import write_trace
from pytest_distparallel.protocol import lifetime, proc
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.codec import Message, encode
from pytest_distparallel.protocol.watching import (
    Abort,
    Joined,
    Quit,
    Report,
    Settled,
    Terms,
    Unwatchable,
)
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.explain.timeline import Timeline
from pytest_distparallel.verdict.waiting import ANSWER_PATIENCE, Clock
from pytest_distparallel.verdict.watching import WatchedWorld

TICK = 0.2
# For a launcher to end by itself, once its processes have been ended.
LAUNCHER_GRACE = 2.0
# For a process that has left its world to end, which gives its peers an error.
_LINGERING = 8.0
# The command of a process that many tests share, whichever has started it.
_FORK_SERVER = "multiprocessing.forkserver"
# That of a socket's path, on macOS, less what is added to the folder.
_LONGEST_FOLDER = 104 - len("/distparallel-12345678/watcher")
# Of those that only explain, as a launcher may restart its processes for ever.
_MOST_REPORTS = 20


def listen() -> socket.socket:
    """Its name is the watcher's address."""
    is_short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="distparallel-", dir=None if is_short else "/tmp")
    return socket.create_server(f"{folder}/watcher", family=socket.AF_UNIX, backlog=1024)


def stop_listening(listener: socket.socket) -> None:
    shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)
    listener.close()


@dataclass(eq=False)
class _Process:
    channel: Channel
    journal: int
    terms: Terms
    world: _World | None = None
    rank: int = 0
    # 0 once it is known to have ended.
    pid: int = 0
    lost_at: float = 0

    @property
    def is_connected(self) -> bool:
        return self.channel.fileno() >= 0


@dataclass(eq=False)
class _World:
    name: str
    terms: Terms
    state: WatchedWorld
    timeline: Timeline | None
    trace: Path | None
    # Those of the test in which it last made a call. Its faults are that test's.
    last_terms: Terms
    processes: dict[int, _Process] = field(default_factory=dict)
    # Whether it has made a call since the last time that it was counted.
    has_worked: bool = True


class Watcher:
    def __init__(
        self, listener: socket.socket, narrator: Narrator, say: Callable[[str], None]
    ) -> None:
        """`say` tells the user something at once."""
        self._listener, self._narrator, self._say = listener, narrator, say
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._processes: list[_Process] = []
        self._worlds: list[_World] = []
        # Until they are taken: what has been found, and the size of each world that has worked.
        self.reports: list[Report] = []
        self._sizes: list[int] = []
        self._late: list[Report] = []
        self._clock = Clock(now := time.monotonic(), now)
        self._ticked_at = 0.0
        # Since when processes have been ended, and the children of the owner that started those.
        self.ended_at: float | None = None
        self._launchers: set[int] = set()
        # Its children from before this phase of the test, such as a fixture's server.
        self._elders: Collection[int] = ()
        self._said: set[str] = set()
        self.begin(Terms())

    @property
    def now(self) -> float:
        """It stands still while this process is suspended."""
        return self._clock.elapsed

    @property
    def is_watching(self) -> bool:
        return bool(self._processes)

    def begin(self, terms: Terms) -> None:
        self._terms, self._begun_at, self._numbers = terms, self.now, itertools.count(1)

    def also_wake_for(self, channel: Channel) -> None:
        self._selector.register(channel, selectors.EVENT_READ)

    def wait(self, seconds: float) -> None:
        self._clock = replace(self._clock, wake_at=time.monotonic() + seconds + TICK)
        self._selector.select(seconds)
        self._clock = self._clock.at(time.monotonic())

    def act(self) -> None:
        """After each wait."""
        is_due = self.now - self._ticked_at >= TICK
        self._hear_all(reads_ahead=is_due)
        if is_due:
            self._ticked_at = self.now
        for world in list(self._worlds):
            if is_due and world.state.living:
                self._tick(world)
            else:
                self._keep(world, world.state.check(self.now))
        self._close_those_that_are_over()

    def settle(self, has_failed: bool, is_last: bool = False) -> Settled:
        """All that has been found so far, as a test's phase or the command ends."""
        self._hear_all(reads_ahead=True)
        for world in list(self._worlds):
            if not world.state.living:
                self._close(world)
                continue
            self._keep(world, world.state.check_now())
            if has_failed and world.last_terms is self._terms:
                self._locate(world)
                self._keep(world, filter(None, [world.state.whereabouts()]))
            if self._count(world):
                self._write_trace(world)
            # The next test that makes the same mistake is to fail too.
            if world.state.start_afresh():
                self._tell(world, world.state.living, world.terms)
        self.end_launchers()
        settled = Settled(self.reports + self._late * is_last, self._sizes)
        self.reports, self._sizes, self.ended_at, self._launchers = [], [], None, set()
        self._elders = proc.children(self._terms.owner) if self._terms.owner else ()
        return settled

    def give_up(self, report: Report, launcher: int) -> None:
        """On a command that has no world to show for it."""
        self.reports.append(report)
        self._launchers.add(launcher)
        self.ended_at = self.now - LAUNCHER_GRACE

    def end_launchers(self, number: int = signal.SIGTERM) -> None:
        """They might start the same processes again."""
        for pid in self._launchers:
            if self._terms.owner and proc.child_above(pid, self._terms.owner):
                _signal_with_descendants(pid, number)

    def end_the_tests_worlds(self) -> None:
        """As it is interrupted, and will not see to them."""
        for world in [world for world in self._worlds if world.terms is self._terms]:
            self._end(world)

    # Hearing

    def _hear_all(self, reads_ahead: bool) -> None:
        """The dead come first, so that their successors are not taken for their peers."""
        for process in list(self._processes):
            self._hear(process, reads_ahead)
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            self._greet(connection)

    def _greet(self, connection: socket.socket) -> None:
        if self._terms.checks == "off":
            return connection.close()
        process = _Process(Channel(connection), scratch_file(), self._terms)
        with contextlib.suppress(OSError):
            socket.send_fds(connection, [encode(self._terms)], [process.journal])
        self._processes.append(process)
        self._selector.register(process.channel, selectors.EVENT_READ)

    def _hear(self, process: _Process, reads_ahead: bool) -> None:
        # Before the socket, which then has every batch that comes before these lines.
        unsent = read_journal(process.journal) if reads_ahead and process.world else ""
        try:
            while True:
                before = process.channel.bytes_read
                for message in process.channel.read(block=False):
                    self._take(process, message)
                if process.channel.bytes_read == before or not reads_ahead:
                    break
        except (EOFError, ValueError):
            return self._lose(process)
        if unsent:
            self._take(process, m.Recorded(unsent))

    def _take(self, process: _Process, message: Message) -> None:
        world = process.world
        match message:
            case Joined():
                self._place(process, message)
            case Unwatchable(reason):
                self._say_once(f"a process could not be watched: {reason}")
            case m.SpanBegan() | m.SpanEnded() if world and world.timeline:
                world.timeline.hear(process.rank, message)
            case _ if world and world.state.hear(process.rank, message):
                world.has_worked, world.last_terms = True, self._terms

    def _place(self, process: _Process, joined: Joined) -> None:
        name, rank, terms = f"{joined.world} {joined.size}", joined.rank, process.terms
        if not 0 <= rank < joined.size:
            return  # torch refuses that.
        # Worlds that follow one another may share a store.
        fitting = (w for w in self._worlds if w.name == name and w.state.has_room_for(rank))
        if (world := next(fitting, None)) is None:
            state = WatchedWorld(joined.size, terms, self._narrator, self.now)
            trace = Path(f"{terms.trace}-world{next(self._numbers)}.json") if terms.trace else None
            timeline = Timeline(joined.size, time.time()) if trace else None
            world = _World(name, terms, state, timeline, trace, terms)
            self._worlds.append(world)
        process.world, process.rank = world, rank
        process.pid = _peer_of(process.channel.socket, joined.pid)
        world.processes[rank] = process
        world.state.add(rank)

    def _lose(self, process: _Process) -> None:
        if world := process.world:
            self._take(process, m.Recorded(read_journal(process.journal)))
            world.state.lose(process.rank)
        self._selector.unregister(process.channel)
        self._processes.remove(process)
        process.lost_at = self.now
        process.channel.close()
        os.close(process.journal)

    # Acting

    def _tick(self, world: _World) -> None:
        state, is_anyone_leaving = world.state, False
        for process in world.processes.values():
            if process.pid and not process.is_connected:
                process.pid *= lifetime.is_running(process.pid)
                is_lingering = process.pid > 0 and self.now - process.lost_at < _LINGERING
                is_anyone_leaving |= is_lingering or proc.process_state(process.pid) in ("R", "D")
        step = state.step(self.now, is_anyone_leaving)
        self._keep(world, step.reports)
        self._tell(world, step.probe, m.Probe(step.detailed))
        if absence := state.absence():
            self._say_once(absence)
        if step.is_deadlocked:
            self._end(world)
        elif self._is_overdue(world):
            self._locate(world)
            self._keep(world, [state.overdue()])
            self._end(world)
        elif step.is_quiet:
            self._locate(world)
            self._write_trace(world)
            if mismatch := state.hopeless_mismatch():
                self._keep(world, [mismatch])
                self._end(world)
            elif notice := state.notice():
                self._say(f"{self._terms.name}: {notice}")

    def _is_overdue(self, world: _World) -> bool:
        terms = self._terms
        is_late = self.now - self._begun_at > (terms.deadline or math.inf)
        return is_late and world.terms is terms and terms.owner is not None

    def _locate(self, world: _World) -> None:
        self._tell(world, world.state.ask(world.state.living), m.Probe(detailed=True))
        deadline = time.monotonic() + ANSWER_PATIENCE
        while not world.state.is_located and time.monotonic() < deadline:
            time.sleep(0.005)
            for process in [each for each in world.processes.values() if each.is_connected]:
                self._hear(process, reads_ahead=True)

    def _tell(self, world: _World, ranks: Iterable[int], message: Message) -> None:
        for rank in ranks:
            world.processes[rank].channel.send(message)

    def _end(self, world: _World) -> None:
        owner, processes = self._terms.owner, [p for p in world.processes.values() if p.pid]
        if (is_current := world.last_terms is self._terms) and self.ended_at is None:
            self.ended_at = self.now
        own = [process.rank for process in processes if process.pid == owner]
        self._tell(world, own, Abort())
        for process in (process for process in processes if process.pid != owner):
            if is_current and (launcher := self._launcher_of(process.pid)):
                self._launchers.add(launcher)
            if own and process.is_connected:
                # A launcher inside the pytest process may answer a failure by killing that.
                process.channel.send(Quit())
            else:
                _signal_with_descendants(process.pid, signal.SIGKILL)
        self._forget(world)

    def _launcher_of(self, pid: int) -> int | None:
        above = self._terms.owner and proc.child_above(pid, self._terms.owner)
        if not above or above in self._elders or _FORK_SERVER in proc.command_of(above):
            return None
        return above

    def _close_those_that_are_over(self) -> None:
        for world in [world for world in self._worlds if world.state.is_over]:
            self._close(world)

    def _close(self, world: _World) -> None:
        self._keep(world, world.state.conclude())
        if absence := world.state.absence():
            self._say_once(absence)
        self._forget(world)

    def _forget(self, world: _World) -> None:
        self._count(world)
        self._write_trace(world)
        self._worlds.remove(world)
        for process in world.processes.values():
            process.world = None

    def _count(self, world: _World) -> bool:
        has_worked, world.has_worked = world.has_worked, False
        self._sizes += [world.state.size] * has_worked
        return has_worked

    def _keep(self, world: _World, reports: Iterable[Report]) -> None:
        for report in reports:
            if world.last_terms is not self._terms:
                text = f"in the processes that {world.last_terms.name} left running, {report.text}"
                self._late += [replace(report, text=text)] * bool(report.fault)
            elif report not in self.reports and (report.fault or len(self.reports) < _MOST_REPORTS):
                self.reports.append(report)

    def _write_trace(self, world: _World) -> None:
        if world.trace and world.timeline:
            trace = world.timeline.trace(world.terms.name, time.time(), self._narrator)
            if problem := write_trace(world.trace, trace):
                self._say_once(problem)

    def _say_once(self, text: str) -> None:
        if (line := f"{self._terms.name}: {text}") not in self._said:
            self._said.add(line)
            self._say(line)


def _peer_of(connection: socket.socket, stated: int) -> int:
    """In another namespace, the id that a process states would be a stranger's here."""
    if not hasattr(socket, "SO_PEERCRED"):
        return stated
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


def _signal_with_descendants(pid: int, number: int) -> None:
    for each in (pid, *proc.descendants(pid)):
        lifetime.send_signal(each, number)
