"""Ports that the kernel picks, so that none is ever guessed."""

from __future__ import annotations

import socket
import weakref

LOOPBACK = "127.0.0.1"


def listen_on(address: str, port: int = 0) -> socket.socket:
    """A socket that can be reached at `address`, by default on a free port."""
    if address == LOOPBACK:
        return socket.create_server((address, port), backlog=1024)
    # A machine's name often resolves, on the machine itself, to an address that others cannot use.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=1024, dualstack_ipv6=both)


class Reservation:
    """A port that the kernel gives only to a server that asks for it by number.

    It is held by a connection whose listener has closed, as when a server restarts.
    """

    def __init__(self, address: str) -> None:
        with listen_on(address) as listener:
            self.port: int = listener.getsockname()[1]
            for end in socket.create_connection((LOOPBACK, self.port)), listener.accept()[0]:
                weakref.finalize(self, end.close)
