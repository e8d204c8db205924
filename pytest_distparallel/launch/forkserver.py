"""A template in a process of its own: a rank loads as a new interpreter, and leaves a copy behind.

The ranks that this copy forks are orphaned at once, and so fall to the host like any other rank.

A run that never replaces its ranks pays one fork more than under `spawn`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from pytest_distparallel.launch.processes import fork
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.codec import decode, encode
from pytest_distparallel.protocol.messages import Importing
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank.link import Descriptors

if TYPE_CHECKING:
    from pytest_distparallel.launch.template import Template


_LARGEST_REQUEST = 1 << 20
_DESCRIPTORS = len(Descriptors.__dataclass_fields__)
# A server may have seconds of importing to do first.
_ANSWER_PATIENCE = 60.0


class ForkServer:
    """As its host holds it. The server itself exists only once the first rank has loaded."""

    def __init__(self, first: RankSpec) -> None:
        self.first = first
        self._socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._pid = 0

    @property
    def pid(self) -> int:
        """0 until there is a server. It is told before the server falls to the host."""
        if not self._pid:
            with contextlib.suppress(OSError, ValueError):
                self._pid = int(self._socket.recv(64, socket.MSG_DONTWAIT))
        return self._pid

    def preload(self, module: str) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(encode(Importing(module)), socket.MSG_DONTWAIT)

    def start(self, spec: RankSpec, theirs: Descriptors) -> int | None:
        """The new rank's process id, or None if there is no server."""
        if not self.pid:
            return None
        descriptors = [descriptor for descriptor in astuple(theirs) if descriptor >= 0]
        self._socket.settimeout(_ANSWER_PATIENCE)
        try:
            socket.send_fds(self._socket, [encode(spec)], descriptors)
            return int(self._socket.recv(64))
        except (OSError, ValueError) as error:
            if isinstance(error, TimeoutError):
                lifetime.send_signal(self._pid)
            return None

    def close(self) -> None:
        """A server ends when its socket has closed."""
        self._socket.close()
        self.far_end.close()


def leave_server(
    template: Template,
    connection: socket.socket,
    host: int,
    begin: Callable[[], None],
    end: Callable[[], None],
) -> bool:
    """In the first rank. The server calls `begin` first, and `end` when it is no longer needed."""

    def become_rank(spec: RankSpec, descriptors: Sequence[int]) -> int:
        connection.close()
        template.become_rank(spec, Descriptors(*[*descriptors, -1][:_DESCRIPTORS]), host)

    def serve() -> int:
        begin()
        lifetime.die_with(host)
        template.take_over()
        while (request := socket.recv_fds(connection, _LARGEST_REQUEST, _DESCRIPTORS))[0]:
            message, descriptors = decode(request[0]), request[1]
            if isinstance(message, Importing):
                template.preload(message.module)
            elif isinstance(message, RankSpec):
                template.get_ready_to_fork()
                if not _fork_orphan(
                    functools.partial(become_rank, message, descriptors), connection
                ):
                    break
                for descriptor in descriptors:
                    os.close(descriptor)
        template.inheritance.clear_up()
        end()
        return 0

    return _fork_orphan(serve, connection)


def _fork_orphan(body: Callable[[], int], connection: socket.socket) -> bool:
    """Run `body` in a process that has fallen to the host, and tell the host its id."""

    def go_between() -> int:
        parent = os.getpid()

        def orphan() -> int:
            while os.getppid() == parent:
                time.sleep(0.0005)
            return body()

        connection.send(b"%d" % fork(orphan))
        return 0

    try:
        return os.waitpid(fork(go_between), 0)[1] == 0
    except ChildProcessError:
        # Collection has had SIGCHLD ignored, so no status is kept.
        return True
