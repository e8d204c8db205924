"""Tells the host of slow imports that tests trigger, so that new ranks do not repeat them."""

from __future__ import annotations

import sys
from collections.abc import Callable

from pytest_distparallel.wire.messages import Importing

# Only modules that are known to start no thread and to change no switch when imported.
_WORTH_PRELOADING = frozenset(
    {
        "sympy",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor",
        "torch.distributed.tensor.parallel",
        "torch.fx.experimental.symbolic_shapes",
    }
)


class _Announcer:
    def __init__(self, send: Callable[[Importing], None]) -> None:
        self._send = send

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _WORTH_PRELOADING:
            self._send(Importing(name))


def announce_to(send: Callable[[Importing], None]) -> None:
    sys.meta_path.insert(0, _Announcer(send))
