"""pytest-timeout: its alarm would break the controller, so it sets the ranks' deadline instead.

`Limits.deadline` in verdict/waiting.py weighs it against the other limits.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import pytest

from pytest_distparallel.compat.originals import signal, time
from pytest_distparallel.protocol.messages import TimeLimit


def has_session_timeout(config: pytest.Config) -> bool:
    # Older versions lack the option.
    is_known = hasattr(config.option, "session_timeout")
    return is_known and bool(config.option.session_timeout or config.getini("session_timeout"))


class TimeoutGuard:
    """A pytest plugin in the pytest process. No timer goes off while that waits for ranks."""

    def __init__(self, using_ranks: Container[pytest.Item]) -> None:
        self._using_ranks = using_ranks
        # The seconds of each timer that was kept from starting.
        self.limits: dict[pytest.Item, float] = {}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        if item not in self._using_ranks:
            return None
        self.limits[item] = settings.timeout
        return True

    def cancel(self, item: pytest.Item) -> None:
        """For an ordinary test that has ended, and after which ranks have work to do."""
        if item.config.pluginmanager.has_plugin("timeout"):
            item.config.hook.pytest_timeout_cancel_timer(item=item)

    @contextlib.contextmanager
    def paused(self) -> Iterator[float]:
        """For an ordinary test that turns out to use ranks. Gives the time left of any alarm."""
        seconds, interval = signal.setitimer(signal.ITIMER_REAL, 0)
        due = time.monotonic() + seconds
        try:
            # One that repeats is no deadline.
            yield 0 if interval else math.ceil(10 * seconds) / 10
        finally:
            if seconds:
                signal.setitimer(signal.ITIMER_REAL, max(due - time.monotonic(), 1e-6), interval)


class RankTimer:
    """A pytest plugin on a rank, which tells the controller in place of starting a timer."""

    def __init__(self, send: Callable[[TimeLimit], None], phase: Callable[[], str]) -> None:
        self._send, self._phase = send, phase

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool:
        self._send(TimeLimit(settings.timeout, item.get_closest_marker("timeout") is not None))
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._phase() == "call":
            self._send(TimeLimit(None))
