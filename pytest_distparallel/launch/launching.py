"""Starting a host: as a fork of the process that collected, or as a fresh interpreter."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pytest_distparallel.integrations import coverage
from pytest_distparallel.launch.host import Host
from pytest_distparallel.launch.processes import HostProcess, detach, fork
from pytest_distparallel.launch.spawn import pid_of, python_command
from pytest_distparallel.launch.starter import Starter
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.codec import decode, encode
from pytest_distparallel.protocol.specs import SpawnRecipe

if TYPE_CHECKING:
    from pytest_distparallel.launch.template import Template


def fork_host(
    recipe: SpawnRecipe, template: Template | None, channel: Channel, others: Sequence[Channel]
) -> HostProcess:
    """The host takes over `channel`, which is closed here, and closes its copies of `others`."""
    controller, owner = os.getpid(), secrets.token_hex(8)

    def serve() -> int:
        for other in others:
            other.close()
        coverage.stop_inherited()
        if template:
            template.take_over()
        return Host(channel, controller, owner, Starter(recipe, template)).serve()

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
