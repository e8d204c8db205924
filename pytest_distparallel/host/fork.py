"""The fork start method: the host and its ranks inherit the controller's imports and tests."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence

import pytest

from pytest_distparallel.host.detaching import detach
from pytest_distparallel.host.relay import Host
from pytest_distparallel.integrations import coverage
from pytest_distparallel.rank.inheriting import run_forked, warm_up
from pytest_distparallel.rank.link import Descriptors
from pytest_distparallel.rank.open_files import OpenFile, open_files
from pytest_distparallel.rank.serving import index_tests
from pytest_distparallel.wire.channel import Channel
from pytest_distparallel.wire.specs import RankSpec


def fork(body: Callable[[], int]) -> int:
    """Run `body` in a child that leads a new session and never returns into pytest."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    with warnings.catch_warnings():
        # Python warns of any thread. Those that make a fork unsafe have been looked for.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        os.setsid()
        status = body()
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def fork_host(
    session: pytest.Session,
    channel: Channel,
    owner: str,
    others: Sequence[Channel],
    on_cpu: bool,
    pipe: int,
) -> int:
    """Start a host that serves `channel`. It closes its copies of `others`."""
    controller = os.getpid()

    def serve() -> int:
        for other in others:
            other.close()
        coverage.stop_inherited()
        warm_up()
        starter = _ForkRankStarter(session, being_read)
        # On an accelerator a late import may initialise the driver, and spoil later forks.
        preload = starter.preload if on_cpu else None
        return Host(channel, controller, owner, starter, preload).serve()

    # What has been imported lives as long as this process. Collecting it over and over would
    # copy the pages that the ranks share with it, and add half a second to its exit.
    gc.freeze()
    # Noted here, since ordinary tests may read on before the host has run at all.
    being_read = [file for file in open_files() if file.can_be_reopened]
    return fork(lambda: detach(pipe, serve))


class _ForkRankStarter:
    def __init__(self, session: pytest.Session, being_read: Sequence[OpenFile]) -> None:
        self._session, self._being_read = session, being_read
        self._tests = index_tests(session.items)
        self._imports: dict[str, threading.Thread] = {}
        self._importing = threading.Lock()

    def __call__(self, spec: RankSpec, theirs: Descriptors, disown: Callable[[], None]) -> int:
        for thread in self._imports.values():
            thread.join()
        # Keeps the ranks' garbage collectors from touching, and so copying, inherited pages.
        gc.freeze()
        host = os.getpid()

        def run() -> int:
            disown()
            run_forked(self._session, self._tests, self._being_read, spec, theirs, host)

        return fork(run)

    def preload(self, module: str) -> None:
        """Import what a rank is importing, so that the next ranks need not."""
        if module not in self._imports:
            self._imports[module] = threading.Thread(target=self._import, args=(module,))
            self._imports[module].daemon = True
            self._imports[module].start()

    def _import(self, module: str) -> None:
        # The rank that needs the module reports any error in it.
        with self._importing, contextlib.suppress(Exception):
            importlib.import_module(module)
