"""Under torchrun: gathers the other launched processes as hosts."""

from __future__ import annotations

import secrets
import selectors
import time
from collections.abc import Sequence

import pytest

from pytest_distparallel.controller.hosts import Hosts
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.launch.torchrun import first_machine_address, keep_alive, launcher_store
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.messages import Hello
from pytest_distparallel.protocol.ports import listen_on
from pytest_distparallel.wording import count, name_ranks

# A connection that has said this much, in reads, and not introduced itself is not a host.
_MAX_READS = 8192


def gather_hosts(hosts: Hosts, torchrun: Torchrun, patience: float) -> list[Hello]:
    """Add a host for every rank but the first. Nothing listens once they have all come."""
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
