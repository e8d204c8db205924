"""A rank's stdout or stderr, kept within bounds."""

from __future__ import annotations

import codecs
import os

from pytest_distparallel.protocol.messages import OUTPUT_LIMIT

_HALF = OUTPUT_LIMIT // 2
_READ_SIZE = 1 << 16


class OutputPipe:
    """Keeps the start and the end of what arrives between two calls of `take`."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._kept = bytearray()
        self._cut = 0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def read(self) -> bool:
        """Take in what the pipe holds. False once every writer has closed it."""
        # Bounded, so that an endless writer cannot keep the host from its other work.
        for _ in range(4):
            try:
                data = os.read(self.descriptor, _READ_SIZE)
            except BlockingIOError:
                break
            if not data:
                return False
            self._kept += data
            if (excess := len(self._kept) - OUTPUT_LIMIT) > 0:
                del self._kept[_HALF : _HALF + excess]
                self._cut += excess
            if len(data) < _READ_SIZE:
                break
        return True

    def take(self) -> str:
        if self._cut:
            self._kept[_HALF:_HALF] = f"\n... {self._cut:,} bytes of output cut ...\n".encode()
        text = self._decode(bytes(self._kept))
        self._kept.clear()
        self._cut = 0
        return text
