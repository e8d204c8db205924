"""The patches that debuggers need on a rank."""

from __future__ import annotations

import cmd
import functools
import io
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from pytest_distparallel.compat import private_python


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

    cmd.Cmd.cmdloop = cmdloop  # type: ignore[method-assign]


def around_ide_pauses(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Enter `context()` while pydevd, which is behind debugpy and PyCharm, holds a thread."""
    patched: list[object] = []

    def patch() -> None:
        debugger = getattr(sys.modules.get("pydevd"), "PyDB", None)
        if debugger is None or debugger in patched:
            return
        patched.append(debugger)
        for name in ("do_wait_suspend", "block_until_configuration_done"):
            if hasattr(debugger, name):
                setattr(debugger, name, _within(context, getattr(debugger, name)))

    patch()
    if not patched:
        # A test may call `debugpy.listen()` itself.
        private_python.watch_imports(lambda _: None, patch)


def _within(
    context: Callable[[], AbstractContextManager[None]], function: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        with context():
            return function(*arguments, **keywords)

    return wrapped
