"""How a spawned rank arrives at the controller's tests: by collecting them again."""

from __future__ import annotations

import gc
import io
import os
import warnings
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

import pytest

from pytest_distparallel.integrations import coverage
from pytest_distparallel.internals import of_pytest, of_start_up
from pytest_distparallel.rank import SPAWNED_PLUGIN_NAME
from pytest_distparallel.rank.errors import start_failure
from pytest_distparallel.rank.link import Descriptors, Link
from pytest_distparallel.rank.parameter_order import ControllersOrder, OrderAnnouncer
from pytest_distparallel.wire import given_plugins, warning_filters
from pytest_distparallel.wire.codec import decode
from pytest_distparallel.wire.messages import StartFailed
from pytest_distparallel.wire.specs import RankSpec, SpawnRecipe

# What else a rank does once it has collected, and before it joins its world.
AfterCollection = Callable[[pytest.Session, Sequence[pytest.Item], RankSpec, Link], None]


def main(numbers: tuple[int, ...], host: int, then: AfterCollection | None = None) -> None:
    descriptors = Descriptors(*numbers)
    orders = os.pread(descriptors.dump, os.fstat(descriptors.dump).st_size, 0)
    os.ftruncate(descriptors.dump, 0)
    recipe, spec = map(decode, orders.splitlines())
    assert isinstance(recipe, SpawnRecipe) and isinstance(spec, RankSpec)
    link = Link(spec, descriptors, host)
    of_start_up.set_arguments(recipe.argv)
    try:
        # Imported only now, so that a crash or a hang while torch loads leaves a stack.
        with warnings.catch_warnings():
            # The controller has imported it under pytest's filters, which may be milder than -W.
            warnings.simplefilter("ignore")
            # Searching torch's modules for garbage as they load takes an eighth of the time.
            gc.disable()
            from pytest_distparallel.rank import master_port

            gc.freeze()
            gc.enable()

        # A conftest.py may make the default group as it loads.
        master_port.provide(spec, descriptors.store)
        collector = _Collector(recipe, spec, link, coverage.start(spec.coverage), then)
        plugins = [*map(given_plugins.load, recipe.plugins), collector]
        status = pytest.main(list(recipe.arguments), plugins=plugins)
        link.send(StartFailed(f"pytest ended with status {int(status)} before running a test"))
    except Exception as error:
        link.send(start_failure(error))


class _Collector:
    __name__ = SPAWNED_PLUGIN_NAME

    def __init__(
        self,
        recipe: SpawnRecipe,
        spec: RankSpec,
        link: Link,
        save_coverage: Callable[[], None],
        then: AfterCollection | None,
    ) -> None:
        self._recipe, self._spec, self._link = recipe, spec, link
        self._save_coverage, self._then = save_coverage, then
        self._files = {Path(file) for file in recipe.files}
        self._wanted = self._files | {parent for file in self._files for parent in file.parents}
        self._items: list[pytest.Item] = []
        self._errors: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        for name, value in self._recipe.options.items():
            setattr(config.option, name, value)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # pytest's faulthandler plugin has pointed crash reports at stderr.
        self._link.catch_crashes()
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        of_pytest.remove_hooks(session.config, lambda _, plugin: plugin is terminal)
        of_pytest.redirect_terminal(session.config, io.StringIO())

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        from pytest_distparallel.rank.switches import seed_everything

        # Parameters drawn at random must come out the same on every rank. torchrun's ranks draw
        # different numbers, which is what shows a missing broadcast.
        if not self._spec.is_like_torchruns:
            seed_everything()
        session.config.pluginmanager.register(ControllersOrder(self._recipe.parameters))

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return None if collection_path in self._wanted else True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and (not report.fspath or self._is_wanted(report.fspath)):
            self._errors.append(f"collecting {report.nodeid} failed:\n{report.longreprtext}")

    def _is_wanted(self, relative: str) -> bool:
        return any(path.as_posix().endswith(relative) for path in self._wanted)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        from pytest_distparallel.rank.serving import index_tests, serve

        if self._errors:
            self._link.send(StartFailed("\n".join(self._errors)))
            self._link.exit()
        self._link.catch_crashes()
        if self._recipe.worker is not None:
            # Only now: other plugins would take this process for a worker while it starts.
            vars(session.config)["workerinput"] = self._recipe.worker
        warning_filters.adopt(self._recipe.warning_filters)
        # As in a forked rank: the search for garbage as it exits then takes no time.
        gc.freeze()
        if self._then:
            self._then(session, self._items, self._spec, self._link)
        OrderAnnouncer(session.config, self._items).announce_to(session.config, self._link)
        serve(session, index_tests(self._items), self._spec, self._link, self._save_coverage)
        return (yield)
