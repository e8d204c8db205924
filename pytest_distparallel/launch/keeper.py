"""The parent of interpreters that were started before there was a host.

Only an ancestor can reap a process, and the host is forked too late to be theirs. So this small
process adopts what descends from them, and passes each status on. It follows the pytest process,
and then the host, and kills all that is left when that one goes. To kill it is to kill the host.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import selectors
import signal
import socket
import termios
import time
from collections.abc import Sequence

from pytest_distparallel.protocol import lifetime, proc

ANY_CHANGE = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
_LIFE_CHECK_INTERVAL = 0.25
_PATIENCE = 5.0

# A command, the variables that it has besides ours, and the socket that it is to inherit.
Child = tuple[Sequence[str], dict[str, str], int]


class Keeper:
    """As the pytest process holds it, and then the host."""

    def __init__(self) -> None:
        self.socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = 0

    def meet(self) -> list[int]:
        """The ids of the processes that it has started, or none if it has gone."""
        try:
            self.socket.settimeout(_PATIENCE)
            self.pid, *children = map(int, self.socket.recv(4096).split())
            self.socket.setblocking(False)
        except (OSError, ValueError):
            return []
        return children if lifetime.is_running(self.pid) else []

    def follow_this_process(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(b"%d" % os.getpid())

    def reap(self) -> tuple[int, int]:
        """As `os.waitpid`, in the host."""
        try:
            pid, status = map(int, self.socket.recv(64).split())
        except BlockingIOError:
            return 0, 0
        except (OSError, ValueError):
            # Its ranks have died unseen. The controller knows what to do about a lost host.
            lifetime.send_signal(os.getpid())
            raise
        return pid, status

    def dismiss(self) -> None:
        """Returns when it has ended all of its descendants, and itself."""
        if not self.pid:
            self.meet()
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
            self.socket.settimeout(_PATIENCE)
            while self.socket.recv(4096):
                pass

    def bury(self) -> None:
        """Orphans fall to pytest itself where it is a container's first process."""
        deadline = time.monotonic() + _PATIENCE
        with contextlib.suppress(ChildProcessError):
            while self.pid and time.monotonic() < deadline:
                if os.waitpid(self.pid, os.WNOHANG)[0]:
                    return
                time.sleep(0.002)


def main(descriptor: int, followed: int, children: Sequence[Child]) -> None:
    lifetime.adopt_orphans()
    os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=descriptor)
    wakeup, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    try:
        pids = [os.getpid(), *_start(children)]
        connection.send(" ".join(map(str, pids)).encode())
        _relay(connection, wakeup, followed)
    finally:
        _end_descendants()
        os._exit(0)


def _start(children: Sequence[Child]) -> list[int]:
    pids = []
    # A pipe, as a rank's streams are. Nobody reads it, so it must not block.
    _, output = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    for stream in (1, 2):
        os.dup2(output, stream)
    for *_, descriptor in children:
        os.set_inheritable(descriptor, False)
    for command, variables, descriptor in children:
        os.set_inheritable(descriptor, True)
        pids.append(os.posix_spawn(command[0], list(command), os.environ | variables, setsid=True))
        os.close(descriptor)
    return pids


def has_output() -> bool:
    """In one of the children: whether any of them has printed."""
    return any(fcntl.ioctl(1, termios.FIONREAD, bytes(4)))


def _relay(connection: socket.socket, wakeup: socket.socket, followed: int) -> None:
    selector = selectors.PollSelector()
    for each in (connection, wakeup):
        selector.register(each, selectors.EVENT_READ)
    # A child of the suite may hold the socket open, so end-of-file is not enough.
    while lifetime.is_running(followed):
        for key, _ in selector.select(_LIFE_CHECK_INTERVAL):
            if not (news := os.read(key.fd, 4096)):
                return
            if key.fileobj is connection:
                followed = int(news)
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, ANY_CHANGE))[0]:
                connection.send(b"%d %d" % change)


def _end_descendants() -> None:
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            for pid in proc.children():
                lifetime.send_signal(pid)
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.002)
