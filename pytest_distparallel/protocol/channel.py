"""Sockets: one that carries messages, one to a line, and one that listens on a free port."""

from __future__ import annotations

import socket
import threading
from collections import deque

from pytest_distparallel.protocol.codec import Message, decode, encode

_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_DO_NOT_WAIT = socket.MSG_DONTWAIT


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        # A test may have changed the default timeout for new sockets.
        connection.settimeout(None)
        self.socket = connection
        # Bound now, since on a rank a test may mock the methods of all sockets.
        self._send, self._receive = connection.sendall, connection.recv
        self.bytes_read = 0
        self._partial: list[bytes] = []
        self._unread: deque[Message] = deque()
        # A finalizer or a signal handler may log, and so send, in the middle of a send.
        self._sending = threading.RLock()

    @classmethod
    def from_descriptor(cls, descriptor: int) -> Channel:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        return cls(connection)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def close_in_fork(self) -> None:
        """Another thread may have been sending."""
        self._sending = threading.RLock()
        self.close()

    def send(self, message: Message) -> None:
        self.send_line(encode(message))

    def send_line(self, line: bytes, patience: float = -1) -> None:
        """After `patience` seconds, another thread that is sending is no longer waited for."""
        has_turn = self._sending.acquire(timeout=patience)
        try:
            self._send(line, _NO_SIGNAL)
        except OSError:
            pass  # A peer that has gone is noticed by reading.
        finally:
            if has_turn:
                self._sending.release()

    def read(self, *, block: bool = True) -> list[Message]:
        """The messages that one read completes. Raises EOFError when the peer has gone."""
        return [decode(line) for line in self.read_lines(block=block)]

    def read_lines(self, *, block: bool) -> list[bytes]:
        try:
            data = self._receive(1 << 16, 0 if block else _DO_NOT_WAIT)
        except BlockingIOError:
            return []
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        self.bytes_read += len(data)
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        self._partial.append(rest)
        return lines

    def receive(self, leaving: tuple[type[Message], ...] = ()) -> Message:
        """Wait for the next message, and keep those of some kinds for later. Do not also `read`."""
        while True:
            for index, message in enumerate(self._unread):
                if not isinstance(message, leaving):
                    del self._unread[index]
                    return message
            self._unread.extend(self.read())


LOOPBACK = "127.0.0.1"


def listen_on(address: str, port: int = 0) -> socket.socket:
    """A socket that can be reached at `address`, by default on a free port."""
    if address == LOOPBACK:
        return socket.create_server((address, port), backlog=1024)
    # A machine's name often resolves, on the machine itself, to an address that others cannot use.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=1024, dualstack_ipv6=both)
