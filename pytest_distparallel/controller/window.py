"""A window of tests, as the controller keeps it: what is sent, and what waits for its end."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any

from pytest_distparallel.compat.originals import signal
from pytest_distparallel.compat.patches import Patch, Undo, Where
from pytest_distparallel.controller.hosts import SEND_BUFFER
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.controller.watching import Watch
from pytest_distparallel.controller.work import Work
from pytest_distparallel.protocol.codec import encode

_SIGINT = Patch(
    Where.PYTEST,
    "The `SIGINT` handler, during a window of tests",
    "Ctrl-C acts at the test that the ranks are in",
)

# How many tests are sent ahead. It starts low, since any test that is not a plain pass wastes them.
_LEAST_REACH, _MOST_REACH = 4, 64
# With so many in hand, the ranks do not run out while their results gather.
_ENOUGH_FOR_A_BATCH = 16
# In bytes. The host may be waiting for us to read, so what is sent ahead must fit in its socket.
_LONGEST_ORDER = SEND_BUFFER // _MOST_REACH // 2
# After Ctrl-C: for results that are on their way already.
_RESULT_PATIENCE = 0.05


class Window:
    """Ctrl-C and the watcher's start are put off until pytest has caught up with the ranks."""

    def __init__(self, pool: Pool, following: Iterable[Work], watch: Watch | None) -> None:
        self.pool, self._watch = pool, watch
        self._following = itertools.takewhile(_is_short, following)
        self._reach = _LEAST_REACH
        # Those that have been sent, and whose turn in the pytest process has not come.
        self.waiting: deque[Work] = deque(itertools.islice(self._following, self._reach))
        self._restore_handler: Undo | None = None
        self._is_interrupted = False

    @property
    def may_batch(self) -> bool:
        return len(self.waiting) >= _ENOUGH_FOR_A_BATCH

    def top_up(self) -> None:
        if 2 * len(self.waiting) <= self._reach and self.pool.is_window_open:
            self._reach = min(2 * self._reach, _MOST_REACH)
            if more := [*itertools.islice(self._following, self._reach - len(self.waiting))]:
                self.waiting += more
                self.pool.extend_window([work.order for work in more])

    def defer_ctrl_c(self) -> None:
        # None stands for a handler that Python could not put back.
        previous: Any = signal.getsignal(signal.SIGINT)
        if previous not in (None, signal.SIG_IGN):
            self._restore_handler = _SIGINT.undone_by(
                lambda: signal.signal(signal.SIGINT, previous)
            )
            signal.signal(signal.SIGINT, self._on_ctrl_c)

    def _on_ctrl_c(self, *_: object) -> None:
        if self._is_interrupted:
            return self._let_ctrl_c_through()
        self._is_interrupted = True
        return self.pool.close_window()

    def keep_up(self, is_reported: bool) -> None:
        """Lets through what was put off, once the ranks are no longer ahead."""
        if self._watch:
            if self._watch.is_wanted:
                self.pool.close_window()
            self._watch.defer(self.pool.may_be_ahead)
        if self.pool.may_be_ahead:
            return
        if is_reported or not (self._is_interrupted and self._has_result()):
            self._let_ctrl_c_through()

    def _has_result(self) -> bool:
        """A window's last test is often one that failed, perhaps long before Ctrl-C."""

        def is_decided() -> bool:
            records = self.pool.records
            return any(r.ended_badly for r in records) or not any(r.is_busy for r in records)

        self.pool.wait_until(is_decided, _RESULT_PATIENCE)
        return is_decided()

    def _let_ctrl_c_through(self) -> None:
        if self._restore_handler:
            self._restore_handler()
        if self._is_interrupted:
            self._is_interrupted = False
            signal.raise_signal(signal.SIGINT)


def _is_short(work: Work) -> bool:
    return len(encode(work.order)) <= _LONGEST_ORDER
