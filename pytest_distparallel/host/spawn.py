"""The spawn start method: the host and each rank are fresh interpreters."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple

from pytest_distparallel.host.detaching import detach
from pytest_distparallel.host.relay import Host
from pytest_distparallel.internals import of_start_up
from pytest_distparallel.rank.link import Descriptors
from pytest_distparallel.wire.channel import Channel
from pytest_distparallel.wire.codec import decode, encode
from pytest_distparallel.wire.specs import RankSpec, SpawnRecipe


def _pid_of(process: subprocess.Popen[bytes]) -> int:
    # We reap by id, so Popen must neither reap the process nor warn that it is still running.
    process.returncode = 0
    return process.pid


def python_command(module: str, import_path: Sequence[str], *arguments: object) -> list[str]:
    """The command that calls `module.main(*arguments)` with our flags and this import path."""
    code = (
        f"import sys; sys.path[:] = {list(map(str, import_path))!r}; "
        f"from {module} import main; main(*{arguments!r})"
    )
    return [sys.executable, *of_start_up.interpreter_flags(), "-c", code]


def spawn_host(recipe: SpawnRecipe, channel: Channel, owner: str, pipe: int) -> int:
    arguments = channel.fileno(), os.getpid(), owner, pipe
    host = subprocess.Popen(
        python_command(__name__, recipe.import_path, *arguments),
        env=recipe.environment,
        stdin=subprocess.PIPE,
        pass_fds=[channel.fileno(), pipe],
        start_new_session=True,
    )
    assert host.stdin is not None
    with host.stdin:
        host.stdin.write(encode(recipe))
    return _pid_of(host)


def main(descriptor: int, controller: int, owner: str, pipe: int) -> None:
    recipe = decode(sys.stdin.buffer.read())
    assert isinstance(recipe, SpawnRecipe)

    def start(spec: RankSpec, theirs: Descriptors, _disown: Callable[[], None]) -> int:
        descriptors = astuple(theirs)
        # The orders wait in the file that will later take the rank's stack dumps.
        with open(theirs.dump, "ab", closefd=False) as orders:
            orders.write(encode(recipe) + encode(spec))
        rank = subprocess.Popen(
            python_command(
                "pytest_distparallel.rank.collecting", recipe.import_path, descriptors, os.getpid()
            ),
            cwd=recipe.directory,
            env={**spec.default_variables, **recipe.environment},
            stdin=subprocess.DEVNULL,
            stdout=theirs.stdout,
            stderr=theirs.stderr,
            pass_fds=[descriptor for descriptor in descriptors if descriptor >= 0],
            start_new_session=True,
        )
        return _pid_of(rank)

    detach(
        pipe, lambda: Host(Channel.from_descriptor(descriptor), controller, owner, start).serve()
    )
