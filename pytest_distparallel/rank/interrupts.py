"""The controller interrupts a rank with SIGINT, which must reach its work and nothing else."""

from __future__ import annotations

from typing import Any

from pytest_distparallel.internals.originals import signal


class Interruptible:
    """A context outside which SIGINT does nothing, as the work that it was meant for has ended."""

    def __init__(self) -> None:
        self._handler: Any = signal.default_int_handler
        self.shut()

    def __enter__(self) -> None:
        signal.signal(signal.SIGINT, self._handler)

    def __exit__(self, *_: object) -> None:
        # A wider fixture may have set a handler of its own.
        self._handler = self.shut() or signal.default_int_handler

    def shut(self) -> Any:
        # Children would inherit SIG_IGN.
        return signal.signal(signal.SIGINT, _do_nothing)


def _do_nothing(*_: object) -> None:
    pass
