"""The controller's connections to its hosts: one here, or under torchrun one for each rank."""

from __future__ import annotations

import contextlib
import secrets
import selectors
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pytest

from pytest_distparallel.compat.originals import time
from pytest_distparallel.launch.processes import HostProcess
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.launch.torchrun import first_machine_address, keep_alive, launcher_store
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.channel import LOOPBACK, Channel, listen_on
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.messages import Hello
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.verdict.waiting import Clock
from pytest_distparallel.wording import count, name_ranks

_HOST_EXIT_PATIENCE = 6.0
_BATCH_SECONDS = 0.02
# In bytes, towards the local host. macOS would give it 8 kB.
SEND_BUFFER = 1 << 18

StartHost = Callable[[Channel, Sequence[Channel]], HostProcess]
Listener = Callable[[m.FromRank], None]


@dataclass(eq=False)
class _Host:
    channel: Channel
    machine: int
    process: HostProcess | None = None


class Hosts:
    """One local host serves every rank, unless torchrun has supplied a host for each."""

    def __init__(self) -> None:
        self.address = LOOPBACK
        self.local_host_lost = False
        self.lost_machine: int | None = None
        # The slow imports that ranks have made, and that templates repeat.
        self.late_imports: set[str] = set()
        self._hosts: list[_Host] = []
        self._selector = selectors.PollSelector()
        self._listeners: dict[int, Listener] = {}
        # The process id of each rank that was asked for and has not exited; 0 until it is known.
        self._living: dict[tuple[int, int], int] = {}

    def start_local_host(self, start: StartHost) -> None:
        ours, theirs = map(Channel, socket.socketpair())
        ours.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER)
        self._hosts[:1] = [_Host(ours, 0, start(theirs, [ours]))]
        self._selector.register(ours, selectors.EVENT_READ, self._hosts[0])
        self.local_host_lost = False

    def add_remote_host(self, channel: Channel, machine: int) -> None:
        self._hosts.append(_Host(channel, machine))
        self._selector.register(channel, selectors.EVENT_READ, self._hosts[-1])

    def once_readable(self, listener: socket.socket, act: Callable[[], None]) -> None:
        self._selector.register(listener, selectors.EVENT_READ, act)

    def _host_of(self, rank: int) -> _Host:
        return self._hosts[rank if len(self._hosts) > 1 else 0]

    def machine_of(self, rank: int) -> int:
        return self._host_of(rank).machine

    @property
    def machines(self) -> int:
        return len({host.machine for host in self._hosts})

    def listen(self, pool: int, listener: Listener | None) -> None:
        if listener is None:
            self._listeners.pop(pool, None)
        else:
            self._listeners[pool] = listener

    def start_ranks(self, pool: int, specs: Sequence[RankSpec], port: int, stream: bool) -> None:
        for host in dict.fromkeys(self._host_of(spec.rank) for spec in specs):
            own = [spec for spec in specs if self._host_of(spec.rank) is host]
            self._living.update({(pool, spec.rank): 0 for spec in own})
            host.channel.send(m.StartRanks(pool, own, self.address, port, stream))
            if host.channel.fileno() < 0:
                self._mourn(host)

    def has_ranks(self, pool: int) -> bool:
        return any(key[0] == pool for key in self._living)

    def share_host(self, rank: int, other: int) -> bool:
        return self._host_of(rank) is self._host_of(other)

    def send(self, rank: int, order: Message) -> None:
        self._host_of(rank).channel.send(order)

    def broadcast(self, size: int, order: Message) -> None:
        for host in self._hosts[:size]:
            host.channel.send(order)

    def now(self) -> float:
        return time.monotonic()

    def poll(self, timeout: float) -> None:
        for key, _ in self._selector.select(max(timeout, 0)):
            if not isinstance(key.data, _Host):
                self._selector.unregister(key.fileobj)
                key.data()
                continue
            try:
                received = key.data.channel.read(block=False)
            except (EOFError, ValueError):
                self._lose(key.data)
                continue
            for envelope in received:
                if isinstance(envelope, m.FromRank):
                    self._deliver(envelope)

    def let_news_gather(self) -> None:
        """Waking for each message would cost this process more than a small test costs a rank."""
        time.sleep(_BATCH_SECONDS)
        self.poll(0)

    def catch_up(self) -> None:
        """Hear what has happened, and wait for the news of local ranks that are already gone."""
        self.poll(0)
        gone = [
            key
            for key, pid in self._living.items()
            if pid and self._host_of(key[1]).process and not lifetime.exists(pid)
        ]
        if gone:
            wait_until(self, lambda: self._living.keys().isdisjoint(gone), _HOST_EXIT_PATIENCE)

    def _deliver(self, event: m.FromRank) -> None:
        pool, rank, message = event.pool, event.rank, event.message
        if isinstance(message, m.Importing):
            return self.late_imports.add(message.module)
        if isinstance(message, m.Started):
            self._living[pool, rank] = message.pid
        elif isinstance(message, m.Exited):
            self._living.pop((pool, rank), None)
        if listener := self._listeners.get(pool):
            listener(event)

    def _lose(self, host: _Host) -> None:
        self._selector.unregister(host.channel)
        self._end(host, patience=0)
        if len(self._hosts) > 1:
            self.lost_machine = host.machine
        else:
            self.local_host_lost = True
        self._mourn(host)

    def _mourn(self, host: _Host) -> None:
        for pool, rank in [key for key in self._living if self._host_of(key[1]) is host]:
            self._deliver(m.FromRank(pool, rank, 0, m.Exited(None)))

    def _end(self, host: _Host, patience: float) -> None:
        host.channel.close()
        process, host.process = host.process, None
        if process is None:
            return
        process.end(patience)
        if process.status == 0:
            return
        # The host did not clear up after itself.
        for (_, rank), pid in self._living.items():
            if pid and self._host_of(rank) is host:
                lifetime.send_signal(-pid)
        lifetime.kill_descendants_of(process.owner)

    def close_local_host(self) -> None:
        for host in self._hosts[:1]:
            host.channel.send(m.Goodbye(0))
            self._end(host, _HOST_EXIT_PATIENCE)

    def dismiss_remote_hosts(self, exit_status: int) -> None:
        for host in self._hosts[1:]:
            host.channel.send(m.Goodbye(exit_status))
            # Closing with unread data would reset the connection, and could lose the goodbye.
            with contextlib.suppress(EOFError, ValueError, OSError):
                host.channel.read(block=False)
            host.channel.close()


def wait_until(hosts: Hosts, done: Callable[[], object], seconds: float) -> None:
    """Listen to the hosts until `done()`, or for this long."""
    clock = Clock(now := hosts.now(), now)
    while not done() and clock.elapsed < seconds:
        clock = clock.sleeping(seconds - clock.elapsed)
        hosts.poll(clock.wake_at - clock.read_at)
        clock = clock.at(hosts.now())


# A connection that has said this much, in reads, and not introduced itself is not a host.
_MAX_READS = 8192


def gather_hosts(hosts: Hosts, torchrun: Torchrun, patience: float) -> list[Hello]:
    """Add a host for every rank but the first. Nothing listens once they have all come.

    Until then it listens on all interfaces, and its token is only as secret as torchrun's store.
    """
    hosts.address = first_machine_address(torchrun)
    token = secrets.token_hex(16)
    joined: dict[int, tuple[Hello, Channel]] = {}
    reads: dict[Channel, int] = {}
    deadline = time.monotonic() + patience
    with listen_on(hosts.address) as listener, selectors.PollSelector() as selector:
        try:
            store = launcher_store(patience)
            store.set("controller", f"{listener.getsockname()[1]} {token}")
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise pytest.UsageError(f"torchrun's other processes did not answer: {cause}") from None
        selector.register(listener, selectors.EVENT_READ)
        while len(joined) < torchrun.size - 1 and (remaining := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(remaining):
                if key.fileobj is listener:
                    channel = keep_alive(listener.accept()[0])
                    selector.register(channel, selectors.EVENT_READ, channel)
                    reads[channel] = 0
                    continue
                channel = key.data
                reads[channel] += 1
                try:
                    received = channel.read(block=False)
                    if not received and reads[channel] < _MAX_READS:
                        continue
                except (EOFError, ValueError):
                    received = []
                selector.unregister(channel)
                del reads[channel]
                hello = received[0] if received else None
                if isinstance(hello, Hello) and _has_token(hello, token):
                    joined[hello.rank] = hello, channel
                else:
                    channel.close()
    for stray in reads:
        stray.close()
    for _, (hello, channel) in sorted(joined.items()):
        hosts.add_remote_host(channel, hello.machine)
    if missing := set(range(1, torchrun.size)) - joined.keys():
        raise pytest.UsageError(
            f"torchrun's {name_ranks(missing)} did not join within {patience:.0f} s: "
            "check that every machine runs the same command on the same distributed tests"
        )
    return [hello for hello, _ in joined.values()]


def _has_token(hello: Hello, token: str) -> bool:
    return secrets.compare_digest(str(hello.token).encode(errors="replace"), token.encode())


def disagreement(tests: Sequence[str], hellos: Sequence[Hello]) -> str | None:
    """Why the machines cannot run together, if they cannot."""
    for hello in sorted(hellos, key=lambda hello: hello.rank):
        who = f"machine {hello.machine} (rank {hello.rank})"
        if hello.problem:
            return f"{who} cannot run the tests: {hello.problem}"
        for differing, verb in (
            (set(tests) - set(hello.tests), "lacks"),
            (set(hello.tests) - set(tests), "alone has"),
        ):
            if differing:
                return (
                    f"the machines collected different tests: {who} {verb} "
                    f"{count(len(differing), 'test')}, such as {min(differing)}; "
                    "give every machine the same files and arguments"
                )
    return None
