"""Under torchrun: how the launched processes find one another. All but the first become hosts."""

from __future__ import annotations

import contextlib
import io
import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any, NoReturn

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.patches import Patch, Undo, Where
from pytest_distparallel.launch.host import LOST_CONTROLLER
from pytest_distparallel.launch.processes import HostProcess
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.channel import LOOPBACK, Channel
from pytest_distparallel.protocol.messages import Hello

PATCH = Patch(
    Where.PYTEST,
    "Under torchrun: the first process's `SIGTERM` handler, and the others' terminal",
    "One report is printed, even if a process is lost",
)

# A machine that has not acknowledged anything for this long is lost.
SILENCE_LIMIT = 10


def first_machine_address(torchrun: Torchrun) -> str:
    if torchrun.local_size == torchrun.size or torchrun.address == "localhost":
        return LOOPBACK
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(torchrun.address).is_loopback:
            return LOOPBACK
    return torchrun.address


def launcher_store(patience: float) -> Any:
    """torchrun's own store, through which the controller publishes where it listens."""
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"distparallel/{attempt}", store)


def keep_alive(connection: socket.socket) -> Channel:
    """The kernel watches for a lost machine, so a busy one is never mistaken for it."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        ("TCP_NODELAY", 1),
        ("TCP_KEEPIDLE", 2),
        ("TCP_KEEPINTVL", 1),
        ("TCP_KEEPCNT", SILENCE_LIMIT - 2),
        ("TCP_USER_TIMEOUT", SILENCE_LIMIT * 1000),
    ):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return Channel(connection)


def serve_as_host(
    torchrun: Torchrun,
    tests: list[str],
    problem: str | None,
    start_host: Callable[[Channel], HostProcess],
    patience: float,
) -> NoReturn:
    """Host one rank for the controller, then exit with its status, writing no report."""

    def leave(status: int, why: str) -> NoReturn:
        if status and torchrun.local_rank == 0:
            print(f"distparallel: {why}", file=sys.stderr, flush=True)
        os._exit(status)

    try:
        port, token = launcher_store(patience).get("controller").decode().split()
        address = first_machine_address(torchrun), int(port)
        channel = keep_alive(socket.create_connection(address, timeout=patience))
    except (OSError, RuntimeError) as error:
        cause = problem or str(error).partition("\n")[0]
        leave(1, f"torchrun's first process did not answer; has it distributed tests? ({cause})")
    channel.send(Hello(token, torchrun.rank, torchrun.machine, tests, problem))
    host = start_host(channel)
    try:
        host.wait(None)
    except KeyboardInterrupt:
        leave(2, "interrupted")
    if (status := host.status) is None:
        lifetime.kill_descendants_of(host.owner)
        leave(1, "this machine's host died")
    if status == LOST_CONTROLLER:
        leave(1, "lost contact with torchrun's first process")
    leave(status, f"the run ended with status {status}; the first machine has the report")


class HeldOutput:
    """A pytest plugin. A host never returns to pytest, so what is held is never shown."""

    def __init__(self) -> None:
        self._held = io.StringIO()
        self._release: Undo | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._config = session.config
        self._release = private_pytest.redirect_terminal(session.config, self._held, PATCH)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self.pytest_sessionfinish()
        return (yield)

    def pytest_sessionfinish(self) -> None:
        if self._release:
            self._release()
            self._release = None
            if terminal := private_pytest.terminal_stream(self._config):
                terminal.write(self._held.getvalue())


def end_as_on_ctrl_c() -> Undo:
    """SIGTERM is torchrun's way of saying that a process was lost. The results are still wanted."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    return PATCH.undone_by(lambda: signal.signal(signal.SIGTERM, previous))
