"""What pytest shows or writes while a test runs, sent to the controller as it comes."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Sequence

import pytest

from pytest_distparallel.compat import of_pytest_logs, private_pytest
from pytest_distparallel.compat.originals import functools
from pytest_distparallel.protocol.messages import Logged, Shown
from pytest_distparallel.rank.link import Link


def forward(
    config: pytest.Config, link: Link, logs: Sequence[str], phase: Callable[[], str]
) -> contextlib.ExitStack:
    """Until the result is closed."""

    def send(log: str, text: str) -> bool:
        # A child that the test has forked must keep off the rank's channel.
        if not link.is_in_child:
            link.send(Logged(log, phase(), text))
        return not link.is_in_child

    stack = contextlib.ExitStack()
    for log in logs:
        stack.enter_context(of_pytest_logs.divert_log(config, log, functools.partial(send, log)))
    if config.getoption("setupshow", False):
        private_pytest.redirect_terminal(config, _Terminal(link))
    return stack


class _Terminal(io.StringIO):
    """pytest begins each line of --setup-show with a newline, and ends it with a flush."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def flush(self) -> None:
        if text := self.getvalue().strip("\n"):
            self._link.send(Shown(text))
        self.seek(0)
        self.truncate()
