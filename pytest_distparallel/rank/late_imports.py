"""Tells the host of slow imports that tests trigger, so that new ranks do not repeat them."""

from __future__ import annotations

from collections.abc import Callable

from pytest_distparallel.compat import private_python, private_torch
from pytest_distparallel.protocol.messages import Importing

# Only modules that are known to start no thread and to change no switch when imported.
_WORTH_PRELOADING = frozenset(
    {
        "sympy",
        private_torch.COMPILER_MODULE,
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor",
        "torch.distributed.tensor.parallel",
        "torch.fx.experimental.symbolic_shapes",
    }
)


def announce_to(send: Callable[[Importing], None]) -> None:
    def announce(module: str) -> None:
        if module in _WORTH_PRELOADING:
            send(Importing(module))

    private_python.watch_imports(announce)
