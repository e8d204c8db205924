"""Puts off a Ctrl-C until pytest has reported the tests that the ranks have got through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_distparallel.compat.originals import signal
from pytest_distparallel.compat.patches import Patch, Undo, Where

_SIGINT = Patch(
    Where.PYTEST,
    "The `SIGINT` handler, during a window of tests",
    "Ctrl-C acts at the test that the ranks are in",
)


class DeferredCtrlC:
    """A second one is not put off."""

    def __init__(self) -> None:
        self._undo: Undo | None = None
        self._is_pending = False

    def defer(self, at_once: Callable[[], None]) -> None:
        def note(*_: object) -> None:
            if self._is_pending:
                return self.let_through()
            self._is_pending = True
            return at_once()

        # None stands for a handler that Python could not put back.
        previous: Any = signal.getsignal(signal.SIGINT)
        if self._undo is None and previous not in (None, signal.SIG_IGN):
            self._undo = _SIGINT.undone_by(lambda: signal.signal(signal.SIGINT, previous))
            signal.signal(signal.SIGINT, note)

    def let_through(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo()
        if self._is_pending:
            self._is_pending = False
            signal.raise_signal(signal.SIGINT)
