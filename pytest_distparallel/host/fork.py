"""Forked ranks, which inherit the imports and the tests of a process that has collected."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import random
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

import pytest

from pytest_distparallel.host.detaching import fork
from pytest_distparallel.integrations import coverage
from pytest_distparallel.internals import of_pytest, of_python, of_torch_operators
from pytest_distparallel.rank import late_imports
from pytest_distparallel.rank.link import Descriptors, Link
from pytest_distparallel.rank.open_files import open_files, reopen
from pytest_distparallel.rank.parameter_order import OrderAnnouncer
from pytest_distparallel.rank.serving import index_tests, serve
from pytest_distparallel.wire.specs import RankSpec


class Template:
    """The state that collection left. It is made there and then, and used after a fork."""

    def __init__(
        self, session: pytest.Session, items: Sequence[pytest.Item], *, is_one_of_many: bool
    ) -> None:
        """`is_one_of_many` if the other ranks come from other collections."""
        self._session, self._items, self._is_one_of_many = session, items, is_one_of_many
        # Ordinary tests, or the first rank, may read on before the fork has run at all.
        self._being_read = [file for file in open_files() if file.can_be_reopened]
        # Python reseeds it in every fork, where a module's own seed would be lost.
        self._random_state = random.getstate()
        self._imports: dict[str, threading.Thread] = {}
        self._importing = threading.Lock()

    def take_over(self) -> None:
        """In the process that keeps it: do once what every new rank would otherwise do."""
        coverage.stop_inherited()
        of_torch_operators.prepare()
        self._tests = index_tests(self._items)
        self._announcer = None
        if self._is_one_of_many:
            self._announcer = OrderAnnouncer(self._session.config, self._items)

    def preload(self, module: str) -> None:
        """Begin to import what a rank has imported, so that the next ranks need not."""
        if module not in self._imports:
            self._imports[module] = threading.Thread(target=self._import, args=(module,))
            self._imports[module].daemon = True
            self._imports[module].start()

    def _import(self, module: str) -> None:
        # The rank that needs the module reports any error in it.
        with self._importing, contextlib.suppress(Exception):
            importlib.import_module(module)

    def get_ready_to_fork(self) -> None:
        for thread in self._imports.values():
            thread.join()
        # Keeps the ranks' garbage collectors from touching, and so copying, inherited pages.
        gc.freeze()

    def start(self, spec: RankSpec, theirs: Descriptors, disown: Callable[[], None]) -> int:
        """In a host: fork a rank."""
        self.get_ready_to_fork()
        host = os.getpid()

        def run() -> int:
            disown()
            self.become_rank(spec, theirs, host)

        return fork(run)

    def become_rank(self, spec: RankSpec, descriptors: Descriptors, host: int) -> NoReturn:
        config = self._session.config
        link = Link(spec, descriptors, host)
        reopen(self._being_read)
        of_python.forget_exit_handlers()
        of_pytest.abandon_capture(config)
        if self._announcer:
            self._announcer.announce_to(config, link)
        if self._is_one_of_many and not spec.is_worker:
            random.setstate(self._random_state)
        late_imports.announce_to(link.send)
        serve(self._session, self._tests, spec, link, coverage.start(spec.coverage))
