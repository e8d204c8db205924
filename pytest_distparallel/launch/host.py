"""The host: it starts ranks and relays their messages until the controller goes, then ends them.

It also takes the ranks through a window of tests, since it has to see each test end in any case, to
tell one test's output from the next's.

Each rank leads its own session, and its orphaned descendants fall to the host, which ends them with
it. If the host is killed, the kernel kills the ranks, and the controller ends their process groups
and any process that has the host's mark in its environment.
"""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pytest_distparallel.integrations import coverage
from pytest_distparallel.launch import processes
from pytest_distparallel.launch.processes import HostProcess, detach, fork, pid_of, python_command
from pytest_distparallel.launch.rank_process import OutputPipe, RankProcess
from pytest_distparallel.launch.starter import Starter
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.channel import Channel, listen_on
from pytest_distparallel.protocol.codec import (
    Message,
    decode,
    encode,
    encode_from_rank,
    split_run,
    type_of,
)
from pytest_distparallel.protocol.specs import RankSpec, SpawnRecipe
from pytest_distparallel.rank import master_port
from pytest_distparallel.verdict.window import Window

if TYPE_CHECKING:
    from pytest_distparallel.launch.early import EarlyInterpreters
    from pytest_distparallel.launch.template import Template


LOST_CONTROLLER = 70

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
# What a rank printed before one of these must reach the controller first.
_AFTER_OUTPUT = (m.Ready, m.StartFailed, m.Finished, m.NeedInput, m.Exited, m.Logged, m.Shown)
_LIFE_CHECK_INTERVAL = 0.25
_DUMP_CHECK_INTERVAL = 0.02
# For a fork server to clear away what its collection made.
_SERVER_EXIT_PATIENCE = 1.5
_KILL_PATIENCE = 4.0


class Host:
    def __init__(
        self, controller: Channel, controller_pid: int, owner: str, starter: Starter
    ) -> None:
        self._controller, self._controller_pid, self._owner = controller, controller_pid, owner
        self._starter = starter
        self._ranks: dict[tuple[int, int], RankProcess] = {}
        # Unlike epoll, poll keeps no kernel state that a forked rank would share.
        self._selector = selectors.PollSelector()
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._handlers_before = {
            number: signal.getsignal(number) for number in (*_ENDING_SIGNALS, signal.SIGCHLD)
        }
        # Ranks whose fork server is still loading.
        self._waiting: list[m.StartRanks] = []
        self._windows: dict[int, Window] = {}
        self._serving = True
        self._sweeping = False
        self._exit_status = LOST_CONTROLLER

    def serve(self) -> int:
        """Returns the status that the controller's goodbye gave."""
        lifetime.adopt_orphans()
        _raise_descriptor_limit()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _ENDING_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_serving", False))
        self._watch(self._wakeup.fileno(), self._on_signal)
        self._watch(self._controller.fileno(), self._on_controller)
        if self._starter.news is not None:
            self._watch(self._starter.news, self._reap)
        try:
            # A child of the controller may hold its socket open, so end-of-file is not enough.
            while self._serving and lifetime.is_running(self._controller_pid):
                next_check = time.monotonic() + _LIFE_CHECK_INTERVAL
                while self._serving and (remaining := next_check - time.monotonic()) > 0:
                    self._turn(remaining)
        finally:
            self._end_everything()
        return self._exit_status

    def _turn(self, patience: float) -> None:
        dumping = [process for process in self._ranks.values() if process.owes_stack]
        interval = _DUMP_CHECK_INTERVAL if dumping else patience
        began = time.monotonic()
        ready = self._selector.select(interval)
        for window in self._windows.values():
            window.count(min(time.monotonic() - began, interval))
        for key, _ in ready:
            # An earlier handler of this turn may have closed the descriptor.
            if self._selector.get_map().get(key.fd) is key:
                key.data()
        for process in dumping:
            if process in self._ranks.values() and (stack := process.requested_stack()):
                self._forward(process, encode(stack))

    def _watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)

    def _unwatch(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)

    def _on_controller(self) -> None:
        try:
            orders = self._controller.read(block=False)
        except EOFError:
            self._serving = False
            return
        for order in orders:
            self._obey(order)

    def _obey(self, order: Message) -> None:
        match order:
            case m.Goodbye(status):
                self._serving, self._exit_status = False, status
            case SpawnRecipe():
                self._starter.recipe = order
            case m.StartRanks():
                self._start(order)
            case m.ToRanks(pool, message, rank):
                for process in self._find(pool, rank):
                    is_probe = isinstance(message, m.Probe | m.BreakOff | m.Watch | m.Resume)
                    (process.probes if is_probe else process.commands).send(message)
            case m.RunWindow(pool, size, tests):
                self._windows[pool] = Window(tests, size, time.monotonic())
                self._begin(pool, tests[0])
            case m.ExtendWindow(pool, tests) if pool in self._windows:
                self._windows[pool].extend(tests, time.monotonic())
            case m.CloseWindow(pool):
                self._close_window(pool)
            case m.DumpStack(pool, rank):
                for process in self._find(pool, rank):
                    process.request_stack()
            case m.EndRank(pool, rank, kill):
                self._waiting = [each for each in self._waiting if each.pool != pool]
                for process in self._find(pool, rank):
                    if kill:
                        process.kill()
                    else:
                        lifetime.send_signal(process.pid, signal.SIGINT)

    def _begin(self, pool: int, test: m.RunTest) -> None:
        line = encode(test)
        for process in self._find(pool, None):
            process.commands.send_line(line)

    def _close_window(self, pool: int) -> None:
        if self._windows.pop(pool, None):
            self._controller.send(m.FromRank(pool, 0, 0, m.WindowClosed()))

    def _find(self, pool: int, rank: int | None) -> list[RankProcess]:
        return [p for p in self._ranks.values() if p.pool == pool and rank in (None, p.rank)]

    def _start(self, order: m.StartRanks) -> None:
        port = order.port
        self._starter.expect(order.specs)
        for spec in order.specs:
            if port and self._starter.must_wait(spec):
                self._waiting.append(replace(order, specs=[spec], port=port))
                continue
            try:
                with contextlib.ExitStack() as stack:
                    store = -1
                    if spec.rank == 0 and not port:
                        # Bound here and inherited, so that no other process can take the port.
                        listener = stack.enter_context(listen_on(order.address))
                        store, port = listener.fileno(), listener.getsockname()[1]
                    self._start_rank(order, spec, store, port)
            except OSError as error:
                failure = m.StartFailed(
                    f"the process could not be created: {processes.explain_full_disk(error)}"
                )
                self._controller.send(m.FromRank(order.pool, spec.rank, 0, failure))
                return

    def _start_the_waiting(self) -> None:
        orders, self._waiting = self._waiting, []
        for order in orders if self._serving else ():
            self._start(order)

    def _start_rank(self, order: m.StartRanks, spec: RankSpec, store: int, port: int) -> None:
        variables = {lifetime.OWNER_VARIABLE: self._owner, lifetime.WORLD_VARIABLE: str(order.pool)}
        if spec.has_place:
            variables |= master_port.variables(order.address, spec.master_port or port)
        variables |= spec.variables
        spec = replace(spec, variables=variables, address=order.address, store_port=port)
        key = (order.pool, spec.rank)
        process = self._ranks[key] = RankProcess(*key, order.stream_output)
        try:
            process.start(self._starter, spec, store, self._disown)
        except OSError:
            self._ranks.pop(key).close()
            raise
        self._watch(process.commands.fileno(), functools.partial(self._on_rank, process))
        for pipe in process.pipes.values():
            self._watch(pipe.descriptor, functools.partial(self._on_output, process, pipe))
        self._controller.send(m.FromRank(*key, 0, m.Started(process.pid, port)))

    def _disown(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers_before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for resource_ in (self._controller, self._wakeup, self._wakeup_writer, self._starter):
            resource_.close()
        for process in self._ranks.values():
            process.close()

    def _on_rank(self, process: RankProcess) -> bool:
        """False if there was nothing to read."""
        read_before = process.commands.bytes_read
        try:
            lines = process.commands.read_lines(block=False)
        except EOFError:
            self._unwatch(process.commands.fileno())
            return False
        for line in lines:
            run, line = split_run(line)
            if run is None or (kind := type_of(line)) is None:
                # Something in the rank wrote to our socket, so its results cannot be trusted.
                process.kill()
                continue
            process.run = run
            message = decode(line) if kind in (m.Importing, m.Loaded) else None
            if isinstance(message, m.Importing):
                self._starter.note_import(message.module)
            self._forward(process, line)
            if isinstance(message, m.Loaded):
                self._starter.has_loaded(process.pid, is_forkable=message.obstacle is None)
                self._start_the_waiting()
        return process.commands.bytes_read > read_before

    def _on_output(self, process: RankProcess, pipe: OutputPipe) -> None:
        if not pipe.read():
            self._unwatch(pipe.descriptor)
        if process.streaming:
            self._forward_output(process)

    def _forward_output(self, process: RankProcess) -> None:
        for stream, pipe in process.pipes.items():
            pipe.read()
            if text := pipe.take():
                self._controller.send(
                    m.FromRank(process.pool, process.rank, process.run, m.Output(stream, text))
                )

    def _forward(self, process: RankProcess, line: bytes) -> None:
        if type_of(line) in _AFTER_OUTPUT:
            self._forward_output(process)
        window = self._windows.get(process.pool)
        if window and (stamp := window.stamp(process.pool)):
            self._controller.send(stamp)
        self._controller.send_line(encode_from_rank(process.pool, process.rank, process.run, line))
        if window:
            match window.hear(process.rank, process.run, line, time.monotonic()):
                case m.RunTest() as test:
                    self._controller.send(m.FromRank(process.pool, 0, test.run, m.WentOn()))
                    self._begin(process.pool, test)
                case m.WindowClosed():
                    self._close_window(process.pool)

    def _on_signal(self) -> None:
        self._wakeup.recv(4096)
        self._reap()

    def _reap(self) -> None:
        while True:
            try:
                pid, status = self._starter.reap()
            except ChildProcessError:
                return
            if pid == 0:
                break
            process = next((p for p in self._ranks.values() if p.pid == pid), None)
            if process is None:
                continue
            process.stopped = os.WIFSTOPPED(status)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                self._bury(process, os.waitstatus_to_exitcode(status))
        if self._sweeping:
            self._sweeping = self._kill_strays()

    def _kill_strays(self) -> bool:
        """Orphans fall to us, wherever they had moved. Those of living ranks are spared."""
        sessions = {os.getsid(0), *(process.pid for process in self._ranks.values())}
        pools = {process.pool for process in self._ranks.values()}
        found = False
        # A server is known before it falls to us, so they are asked for last.
        for pid in set(self._starter.children()) - sessions - self._starter.servers:
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) not in sessions and lifetime.world_of(pid) not in pools:
                    lifetime.send_signal(pid)
                    found = True
        return found

    def _bury(self, process: RankProcess, status: int) -> None:
        lifetime.send_signal(-process.pid)
        self._sweeping = True
        while self._on_rank(process):
            pass
        self._forward(process, encode(process.last_words(status)))
        # The death of an idle rank of another pool is charged to the next test.
        for pool in list(self._windows):
            self._close_window(pool)
        self._unwatch(process.commands.fileno())
        for pipe in process.pipes.values():
            self._unwatch(pipe.descriptor)
        self._ranks.pop((process.pool, process.rank)).close()
        self._starter.has_loaded(process.pid)
        self._start_the_waiting()

    def _end_everything(self) -> None:
        self._serving = False
        self._controller.close()
        for process in self._ranks.values():
            process.kill()
        self._starter.close()
        self._wait_for_children(_SERVER_EXIT_PATIENCE)
        for pid in self._starter.servers.intersection(self._starter.children()):
            lifetime.send_signal(pid)
        self._wait_for_children(_KILL_PATIENCE)
        self._starter.finish()

    def _wait_for_children(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._sweeping = True
            self._reap()
            if not self._ranks and not self._starter.children():
                return
            time.sleep(0.002)


def _raise_descriptor_limit() -> None:
    # The host holds six for each rank, and the usual soft limit is 1024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(8192, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def fork_host(
    recipe: SpawnRecipe,
    template: Template | None,
    channel: Channel,
    others: Sequence[Channel],
    early: EarlyInterpreters | None = None,
) -> HostProcess:
    """The host takes over `channel`, which is closed here, and closes its copies of `others`."""
    controller, owner = os.getpid(), secrets.token_hex(8)

    def serve() -> int:
        for other in others:
            other.close()
        coverage.stop_inherited()
        if template:
            template.take_over()
        return Host(channel, controller, owner, Starter(recipe, template, early)).serve()

    with channel.socket:
        return HostProcess(owner, lambda pipe: fork(partial(detach, pipe, serve)))


def spawn_host(recipe: SpawnRecipe, channel: Channel) -> HostProcess:
    owner = secrets.token_hex(8)

    def launch(pipe: int) -> int:
        host = subprocess.Popen(
            python_command(
                __name__, recipe.import_path, channel.fileno(), os.getpid(), owner, pipe
            ),
            env=recipe.environment,
            stdin=subprocess.PIPE,
            pass_fds=[channel.fileno(), pipe],
            start_new_session=True,
        )
        assert host.stdin is not None
        with host.stdin:
            host.stdin.write(encode(recipe))
        return pid_of(host)

    with channel.socket:
        return HostProcess(owner, launch)


def main(descriptor: int, controller: int, owner: str, pipe: int) -> None:
    recipe = decode(sys.stdin.buffer.read())
    assert isinstance(recipe, SpawnRecipe)
    channel = Channel.from_descriptor(descriptor)
    detach(pipe, lambda: Host(channel, controller, owner, Starter(recipe)).serve())
