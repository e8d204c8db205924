"""Interpreters that import torch while the pytest process does, and then wait to be a new rank.

One is used only if it started as that rank would have, with the same environment variables, hash
seed and limits, and if its import neither failed nor printed. It loads nothing of the suite until
then. launch/keeper.py is its parent.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import resource
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from pytest_distparallel.launch import keeper, processes
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.specs import RankSpec, SpawnRecipe
from pytest_distparallel.rank import master_port
from pytest_distparallel.rank.link import Descriptors

_LARGEST_REQUEST = 1 << 18
# For the rest of an import that began with the pytest process's.
_IMPORT_PATIENCE = 10.0
# Of a rank's default variables, the one that is read as torch loads.
THREADS = "OMP_NUM_THREADS"
# Importing torch reads none of these. It sets the last itself, as its compiler loads.
_READ_LATER = {
    *(lifetime.OWNER_VARIABLE, lifetime.WORLD_VARIABLE, *master_port.VARIABLES),
    "TORCHINDUCTOR_CACHE_DIR",
}


@dataclass
class _Waiting:
    module: str
    variables: Mapping[str, str]
    socket: socket.socket
    pid: int = 0


class EarlyInterpreters:
    """As the pytest process holds them, and then the host."""

    def __init__(self) -> None:
        self.keeper = keeper.Keeper()
        self._waiting: list[_Waiting] = []
        self._inherited = _inherited()

    def start(
        self,
        wanted: Sequence[tuple[str, dict[str, str]]],
        environment: Mapping[str, str],
        directory: Path,
    ) -> None:
        """Each is wanted for a module's `main`, and with some more variables."""
        path = [os.path.abspath(entry) for entry in sys.path]
        with contextlib.ExitStack() as far_ends:
            far_end = far_ends.enter_context(self.keeper.far_end).fileno()
            children: list[keeper.Child] = []
            for module, variables in wanted:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                number = far_ends.enter_context(theirs).fileno()
                self._waiting.append(_Waiting(module, {**environment, **variables}, ours))
                command = processes.python_command(__name__, path, module, number)
                children.append((command, variables, number))
            arguments = far_end, os.getpid(), children
            command = processes.python_command(keeper.__name__, path, *arguments)

            def go_between() -> int:
                null = subprocess.DEVNULL
                started = subprocess.Popen(
                    command,
                    cwd=directory,
                    env=environment,
                    stdin=null,
                    stdout=null,
                    stderr=null,
                    pass_fds=[far_end, *(child[2] for child in children)],
                )
                processes.pid_of(started)
                return 0

            with contextlib.suppress(ChildProcessError):
                os.waitpid(processes.fork(go_between), 0)

    def are_fit(self) -> bool:
        """Asked once, just before the host is forked."""
        pids = self.keeper.meet()
        for each, pid in zip(self._waiting, pids, strict=False):
            each.pid = pid
        return bool(pids) and self._inherited == _inherited()

    def take_over(self) -> None:
        """In the host."""
        self.keeper.follow_this_process()
        os.register_at_fork(after_in_child=self.let_go)

    @property
    def pids(self) -> set[int]:
        """Of those that still wait."""
        return {each.pid for each in self._waiting}

    def start_rank(
        self, recipe: SpawnRecipe, spec: RankSpec, theirs: Descriptors, server: int
    ) -> int | None:
        """As `processes.spawn_rank`, or None if there is no interpreter for this rank."""
        variables = processes.variables_for(recipe, spec) | dict(spec.variables)
        wanted = processes.module_for(recipe, spec), variables.get("PYTHONHASHSEED")
        found = (e for e in self._waiting if (e.module, e.variables["PYTHONHASHSEED"]) == wanted)
        if (each := next(found, None)) is None:
            return None
        self._waiting.remove(each)
        changes = {
            name: variables.get(name) for name, _ in variables.items() ^ each.variables.items()
        }
        may_change = _READ_LATER | (spec.default_variables.keys() - {THREADS})
        with each.socket, contextlib.suppress(OSError):
            each.socket.settimeout(_IMPORT_PATIENCE)
            if changes.keys() <= may_change and each.socket.recv(1):
                limit = resource.RLIMIT_NOFILE
                resource.prlimit(each.pid, limit, resource.getrlimit(limit))
                processes.leave_orders(recipe, spec, theirs)
                request = json.dumps([changes, recipe.import_path]).encode()
                descriptors = [server, *(number for number in astuple(theirs) if number >= 0)]
                socket.send_fds(each.socket, [request], descriptors)
                return each.pid
        lifetime.send_signal(each.pid)
        return None

    def reap(self) -> tuple[int, int]:
        pid, status = self.keeper.reap()
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            for each in [each for each in self._waiting if each.pid == pid]:
                self._waiting.remove(each)
                each.socket.close()
        return pid, status

    def end_those_waiting(self) -> None:
        for pid in self.pids:
            lifetime.send_signal(pid)

    def dismiss(self) -> None:
        self.keeper.dismiss()
        self.let_go()

    def let_go(self) -> None:
        """In a process that has no say over them."""
        self.keeper.socket.close()
        while self._waiting:
            self._waiting.pop().socket.close()


def _inherited() -> object:
    """What else a conftest.py can change, and a new process would get."""
    status, limits = (Path("/proc/self", name).read_text() for name in ("status", "limits"))
    lines = re.findall(r"^(?:Umask|Uid|Gid|Cpus_allowed):.*", status, re.MULTILINE)
    return lines, limits, os.nice(0), processes.python_command("", [])


def main(module: str, descriptor: int) -> None:
    parent = os.getppid()
    lifetime.die_with(parent)
    entry = importlib.import_module(module)
    from pytest_distparallel.launch.new_interpreter import load_torch

    path = list(sys.path)
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as connection:
        watch = load_torch()
        if module == processes.COLLECTING:
            # While there is time: the pytest process is still collecting.
            importlib.import_module("pytest_distparallel.launch.template")
        with watch.ignoring():
            if keeper.has_output():
                os._exit(0)
            connection.send(b"!")
            most = 1 + len(Descriptors.__dataclass_fields__)
            request, descriptors, *_ = socket.recv_fds(connection, _LARGEST_REQUEST, most)
    if not request:
        os._exit(0)
    changes, import_path = json.loads(request)
    for name, value in changes.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    sys.path[:] = [*import_path, *(each for each in sys.path if each not in path)]
    importlib.invalidate_caches()
    server, *numbers = [*descriptors, -1][:most]
    entry.main(tuple(numbers), parent, server, watch=watch)
