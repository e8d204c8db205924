"""Adopting a test, or leaving it to its own harness and saying so. The adapters share this."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel import rank
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.wording import count

if TYPE_CHECKING:
    from pytest_distparallel.adopt.launcher import Launcher

_IS_ADOPTED = pytest.StashKey[bool]()
LAUNCHER_NAME = "distparallel-launcher"


def adopt(item: pytest.Item, size: object) -> None:
    """`size` is a forecast, for known failures and reports: each launch states its own."""
    if item.get_closest_marker("world") is None:
        sizes = (size,) if type(size) is int and size > 0 else ()
        item.add_marker(pytest.mark.world(*sizes))
        item.stash[_IS_ADOPTED] = True


def is_adopted(item: pytest.Item) -> bool:
    return _IS_ADOPTED in item.stash


def leave(item: pytest.Item, reason: str) -> None:
    Leftovers.of(item.config).add(item, reason)


def launcher_of(item: pytest.Item) -> Launcher:
    launcher: Any = item.config.pluginmanager.get_plugin(LAUNCHER_NAME)
    return launcher


def find_override(cls: type, harness: type, names: Iterable[str]) -> str | None:
    """Says which of the harness's methods a class has changed, if any: we would bypass it."""
    for name in names:
        owner = next((each for each in cls.__mro__ if name in vars(each)), harness)
        if owner not in harness.__mro__:
            return f"{owner.__name__} overrides {name}"
    return None


_REASON_FIELD = "distparallel_not_adopted"
_ADOPTED_FIELD = "distparallel_adopted"
_NOTHING = (
    "--dist-adopt adopted nothing: no test that ran handed its workers over from "
    "torch.multiprocessing.spawn, PyTorch's test classes or DeepSpeed's"
)


class Leftovers:
    """A pytest plugin. The facts travel in reports, since xdist's main process has no items."""

    NAME = "distparallel-leftovers"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._running: pytest.Item | None = None
        self._left: dict[pytest.Item, str] = {}
        self._said: set[str] = set()
        self._reported: dict[str, str] = {}
        self._has_adopted = False

    @classmethod
    def of(cls, config: pytest.Config) -> Leftovers:
        plugin: Any = config.pluginmanager.get_plugin(cls.NAME)
        return plugin

    def add(self, item: pytest.Item, reason: str) -> None:
        self._left[item] = reason
        # A test that is left as it is collected may yet be deselected.
        if item is self._running:
            self.say(item.nodeid, reason)

    def say(self, what: str, reason: str) -> None:
        """Once for each reason. What follows may be slow, or hang with no diagnosis."""
        manager = self._config.pluginmanager
        # A rank's reasons reach its controller in reports. xdist's workers speak for themselves.
        others = (rank.PLUGIN_NAME, rank.SPAWNED_PLUGIN_NAME, "dsession")
        if reason in self._said or any(map(manager.has_plugin, others)):
            return
        self._said.add(reason)
        line = f"distparallel: leaving {what} to its own harness: {reason}"
        terminal: Any = manager.get_plugin("terminalreporter")
        with private_pytest.uncaptured(self._config):
            if hasattr(self._config, "workerinput"):
                if self._is_first_worker_with(reason):
                    # Of a worker's streams, only this one leads to the terminal.
                    os.write(2, f"\n{line}\n".encode(errors="replace"))
            elif terminal:
                terminal.ensure_newline()
                # Under -q, pytest does not know that its row of dots is open.
                gap = "\n" * (self._config.get_verbosity() < 0)
                terminal.write_line(gap + line, yellow=True)
                terminal.flush()

    def _is_first_worker_with(self, reason: str) -> bool:
        if factory := private_pytest.temp_path_factory(self._config):
            name = f"distparallel-left-{zlib.crc32(reason.encode(errors='replace'))}"
            try:
                (factory.getbasetemp().parent / name).touch(exist_ok=False)
            except OSError as error:
                return not isinstance(error, FileExistsError)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._running = item
        if item in self._left:
            self.say(item.nodeid, self._left[item])
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item in self._left:
            setattr(report, _REASON_FIELD, self._left[item])
        if (launcher := launcher_of(item)) and item in launcher.ran_on_ranks:
            setattr(report, _ADOPTED_FIELD, True)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_adopted |= hasattr(report, _ADOPTED_FIELD)
        if reason := getattr(report, _REASON_FIELD, None):
            self._reported[report.nodeid] = reason
            self.say(report.nodeid, reason)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        groups = Counter(
            (nodeid.partition("[")[0].rpartition("::")[0], reason)
            for nodeid, reason in self._reported.items()
        )
        for (parent, reason), tests in groups.items():
            terminalreporter.write_line(
                f"distparallel: left {count(tests, 'test')} of {parent} to "
                f"{'its' if tests == 1 else 'their'} own harness: {reason}",
                yellow=True,
            )
        if not self._has_adopted and not self._config.option.collectonly:
            terminalreporter.write_line(f"distparallel: {_NOTHING}", yellow=True)
