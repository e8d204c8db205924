"""Under torchrun, keeps all but the first process quiet if they turn out to be hosts."""

from __future__ import annotations

import io
from collections.abc import Generator
from typing import TextIO

import pytest

from pytest_distparallel.compat import private_pytest


class HeldOutput:
    """A pytest plugin. A host never returns to pytest, so what is held is never shown."""

    def __init__(self) -> None:
        self._held = io.StringIO()
        self._terminal: TextIO | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._config = session.config
        self._terminal = private_pytest.redirect_terminal(session.config, self._held)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self.pytest_sessionfinish()
        return (yield)

    def pytest_sessionfinish(self) -> None:
        if self._terminal is not None:
            self._terminal.write(self._held.getvalue())
            private_pytest.redirect_terminal(self._config, self._terminal)
            self._terminal = None
