"""The forkserver start method: a rank collects as under spawn, and leaves a copy of itself behind.

That copy, the rank's fork server, forks whichever later ranks take the same place in a world. They
are orphaned at once, and so fall to the host like any other rank.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from types import FrameType

import pytest

from pytest_distparallel.host.detaching import fork
from pytest_distparallel.internals import of_python, of_start_up
from pytest_distparallel.rank import collecting
from pytest_distparallel.rank.link import Descriptors, Link
from pytest_distparallel.wire import lifetime
from pytest_distparallel.wire.codec import decode, encode
from pytest_distparallel.wire.frames import is_users
from pytest_distparallel.wire.messages import Importing, Unforkable
from pytest_distparallel.wire.specs import RankSpec

_LARGEST_REQUEST = 1 << 20
_DESCRIPTORS = len(Descriptors.__dataclass_fields__)
# A server may have seconds of importing to do first.
_ANSWER_PATIENCE = 60.0


class ForkServer:
    """As its host holds it. The server itself exists only once the first rank has collected."""

    def __init__(self, spec: RankSpec) -> None:
        self._variables = _collected_with(spec)
        self._socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._pid = 0

    @property
    def pid(self) -> int:
        """0 until there is a server. It is told before the server falls to the host."""
        if not self._pid:
            with contextlib.suppress(OSError, ValueError):
                self._pid = int(self._socket.recv(64, socket.MSG_DONTWAIT))
        return self._pid

    def can_serve(self, spec: RankSpec) -> bool:
        return bool(self.pid) and _collected_with(spec) == self._variables

    def preload(self, module: str) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(encode(Importing(module)), socket.MSG_DONTWAIT)

    def start(self, spec: RankSpec, theirs: Descriptors) -> int | None:
        """The new rank's process id, or None if the server has gone."""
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


def _collected_with(spec: RankSpec) -> dict[str, str]:
    return {**spec.default_variables, **spec.variables, lifetime.WORLD_VARIABLE: ""}


def main(descriptors: tuple[int, ...], host: int, server: int, insists: bool) -> None:
    """The first rank. With `insists`, only what no fork survives keeps it from leaving a server."""
    connection = socket.socket(fileno=server)
    connection.set_inheritable(False)
    exit_handlers: list[str] = []

    def note(caller: FrameType) -> None:
        if is_users(file := caller.f_code.co_filename):
            exit_handlers.append(f"{os.path.basename(file)}:{caller.f_lineno}")

    of_start_up.watch_exit_handlers(note)
    leave = functools.partial(_leave_server, connection, host, insists, exit_handlers)
    collecting.main(descriptors, host, leave)


def _leave_server(
    connection: socket.socket,
    host: int,
    insists: bool,
    exit_handlers: Sequence[str],
    session: pytest.Session,
    items: Sequence[pytest.Item],
    first: RankSpec,
    link: Link,
) -> None:
    # The controller loads this module before it has found out whether torch is there.
    from pytest_distparallel.host.fork import Template
    from pytest_distparallel.host.hazards import find_hazards
    from pytest_distparallel.host.import_watch import IMPORT_WATCH
    from pytest_distparallel.rank import late_imports

    hazards = find_hazards(session.config, session.config.stash[IMPORT_WATCH])
    hazard = hazards.fatal() if insists else hazards.first()
    if not (hazard or insists) and lifetime.children():
        hazard = "collection started a process, which ends with the rank"
    if not (hazard or insists) and exit_handlers and first.is_like_torchruns:
        hazard = f"{exit_handlers[0]} registers an exit handler, which must see what the tests did"
    if hazard:
        connection.close()
        link.send(Unforkable(hazard))
        return
    template = Template(session, items, is_one_of_many=True)

    def become_rank(spec: RankSpec, descriptors: Sequence[int]) -> int:
        connection.close()
        template.become_rank(spec, Descriptors(*[*descriptors, -1][:_DESCRIPTORS]), host)

    def serve() -> int:
        link.abandon()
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
        of_python.run_exit_handlers()
        return 0

    if _fork_orphan(serve, connection):
        # What collection set up, such as a temporary folder, must last as long as the server.
        of_python.forget_exit_handlers()
        late_imports.announce_to(link.send)
    connection.close()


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
