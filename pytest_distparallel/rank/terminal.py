"""A rank's way to the controller's terminal: for debuggers, live logs and --setup-show.

A pause in an IDE stops a test's deadline, but not the time allowed for ranks to start.
"""

from __future__ import annotations

import cmd
import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import pytest

from pytest_distparallel.compat import interception, private_pytest
from pytest_distparallel.compat.originals import functools
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.protocol.messages import Logged, Paused, Shown
from pytest_distparallel.rank.link import Link

_DEBUGGERS = Patch(
    Where.RANK,
    "`cmd.Cmd.cmdloop`, and pydevd's waits for the IDE",
    "A debugger reaches the terminal, and the deadline stands still meanwhile",
)

# The IDE may be holding another thread just as that one sends.
_SEND_PATIENCE = 1.0


def welcome_debuggers(link: Link) -> None:
    def tell(threads: int) -> None:
        if not link.is_in_child:
            link.send(Paused(threads), _SEND_PATIENCE)

    @contextlib.contextmanager
    def paused() -> Iterator[None]:
        tell(1)
        try:
            yield
        finally:
            tell(-1)

    answer_reopened_prompts(link.stdin)
    around_ide_pauses(paused)


def answer_reopened_prompts(stdin: io.TextIOBase) -> None:
    """torch's debugger, like many for child processes, reads /dev/stdin, which is empty here."""
    loop = cmd.Cmd.cmdloop

    @functools.wraps(loop)
    def cmdloop(self: cmd.Cmd, *arguments: Any, **keywords: Any) -> None:
        before = sys.stdin
        if getattr(before, "name", None) in ("/dev/stdin", 0):
            sys.stdin = stdin
        try:
            loop(self, *arguments, **keywords)
        finally:
            sys.stdin = before

    _DEBUGGERS.set(cmd.Cmd, "cmdloop", cmdloop)


def around_ide_pauses(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Enter `context()` while pydevd, which is behind debugpy and PyCharm, holds a thread."""

    def patch(module: object) -> None:
        debugger = getattr(module, "PyDB", None)
        for name in ("do_wait_suspend", "block_until_configuration_done"):
            if hasattr(debugger, name):
                _DEBUGGERS.set(debugger, name, _within(context, getattr(debugger, name)))

    # A test may call `debugpy.listen()` itself.
    interception.once_imported("pydevd", patch)


def _within(
    context: Callable[[], AbstractContextManager[None]], function: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        with context():
            return function(*arguments, **keywords)

    return wrapped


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
        stack.enter_context(private_pytest.divert_log(config, log, functools.partial(send, log)))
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
