"""A template: a process that has loaded something, and from then on only forks ranks.

DTensor and optimizers import torch's compiler on first use, which takes seconds. A rank announces
such an import and the template repeats it, so later ranks inherit it and runs that never need it
never pay.
"""

from __future__ import annotations

import contextlib
import importlib
import random
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

import pytest

from pytest_distparallel.comms import operators
from pytest_distparallel.compat import interception, name_check, private_pytest, private_torch
from pytest_distparallel.compat.private_python import freeze_garbage
from pytest_distparallel.integrations import coverage, randomly
from pytest_distparallel.launch.collection_watch import CollectionWatch
from pytest_distparallel.launch.parameter_order import OrderAnnouncer
from pytest_distparallel.protocol.messages import Importing
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank.link import Descriptors, Link
from pytest_distparallel.rank.seeds import Origin
from pytest_distparallel.rank.serve import index_tests, serve
from pytest_distparallel.rank.shutdown import Inheritance, Shutdown


class Template:
    """The state that collection left. It is made there and then, and used after a fork."""

    def __init__(
        self,
        session: pytest.Session,
        items: Sequence[pytest.Item],
        watch: CollectionWatch,
        origin: Origin,
        is_for_one_place: bool,
    ) -> None:
        self._session, self._items, self._is_for_one_place = session, items, is_for_one_place
        uses = origin.uses() | dict.fromkeys(randomly.generators(session.config), "untouched")
        self.seeded = [name for name, use in uses.items() if use == "seeded"]
        self.drawn = [name for name, use in uses.items() if use == "drawn"]
        if watch.has_taken_a_chance:
            self.drawn.append("the system")
        # Python reseeds it in every fork, where a module's own seed would be lost.
        self._random_state = random.getstate()
        libraries = (each for each in watch.exit_handlers if each.site is None)
        self.inheritance = Inheritance([(h.function, h.arguments, h.keywords) for h in libraries])
        self._imports: dict[str, threading.Thread] = {}
        self._importing = threading.Lock()

    def take_over(self) -> None:
        """In the process that keeps it: do once what every new rank would otherwise do."""
        coverage.stop_inherited()
        operators.prepare()
        for feature in (name_check.DTENSOR, name_check.FSDP):
            name_check.problems(feature)
        self.inheritance.hand_down()
        self._tests = index_tests(self._items)
        # Under `fork`, the pytest process has compared the templates' parameters beforehand.
        if self._is_for_one_place:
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
        self.inheritance.modules.catch_up()
        # Keeps the ranks' garbage collectors from touching, and so copying, inherited pages.
        freeze_garbage()

    def become_rank(self, spec: RankSpec, descriptors: Descriptors, host: int) -> NoReturn:
        config = self._session.config
        link = Link(spec, descriptors, host)
        private_pytest.abandon_capture(config)
        if self._is_for_one_place:
            self._announcer.announce_to(config, link)
        random.setstate(self._random_state)
        announce_slow_imports(link.send)
        shutdown = Shutdown(link)
        shutdown.inherit(self.inheritance)
        serve(
            self._session, self._tests, spec, shutdown, self.seeded, coverage.start(spec.coverage)
        )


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


def announce_slow_imports(send: Callable[[Importing], None]) -> None:
    def announce(module: str) -> None:
        if module in _WORTH_PRELOADING:
            send(Importing(module))

    interception.watch_imports(announce)
