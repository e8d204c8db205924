"""A rank that is a new interpreter: it collects the tests again, and may leave a fork server."""

from __future__ import annotations

import functools
import gc
import importlib
import io
import os
import random
import socket
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.integrations import coverage
from pytest_distparallel.launch import resources
from pytest_distparallel.launch.collection_watch import CollectionWatch
from pytest_distparallel.launch.forkserver import leave_server
from pytest_distparallel.launch.parameter_order import ControllersOrder, OrderAnnouncer, checksums
from pytest_distparallel.launch.recipe import load_plugin, set_arguments, take_warning_filters
from pytest_distparallel.protocol.codec import decode
from pytest_distparallel.protocol.messages import Loaded, StartFailed
from pytest_distparallel.protocol.specs import RankSpec, SpawnRecipe, WorkerRecipe
from pytest_distparallel.rank import SPAWNED_PLUGIN_NAME, master_port, variation
from pytest_distparallel.rank.errors import start_failure
from pytest_distparallel.rank.link import Descriptors, Link
from pytest_distparallel.rank.shutdown import Shutdown


def main(
    numbers: tuple[int, ...],
    host: int,
    server: int,
    kind: type[Collector] | None = None,
    watch: CollectionWatch | None = None,
) -> None:
    """With the socket `server`, it leaves a fork server behind if it can.

    `watch` is from `load_torch`, if this process has called that ahead of its orders.
    """
    descriptors = Descriptors(*numbers)
    orders = os.pread(descriptors.dump, os.fstat(descriptors.dump).st_size, 0)
    os.ftruncate(descriptors.dump, 0)
    recipe, spec = map(decode, orders.splitlines())
    assert isinstance(recipe, SpawnRecipe) and isinstance(spec, RankSpec)
    link = Link(spec, descriptors, host)
    if server >= 0:
        os.set_inheritable(server, False)
    variation.set_hash_order_of_children(spec, recipe.environment)
    set_arguments(recipe.argv)
    try:
        # Only now, so that a crash or a hang while torch loads leaves a stack.
        watch = watch or load_torch()
        status = (kind or Collector)(recipe, spec, link, host, server, watch).run_pytest()
        link.send(StartFailed(f"pytest ended with status {int(status)} before running a test"))
    except Exception as error:
        link.send(start_failure(error))


def load_torch() -> CollectionWatch:
    watch = CollectionWatch()
    with warnings.catch_warnings():
        # The controller has imported it under pytest's filters, which may be milder than -W.
        warnings.simplefilter("ignore")
        # Searching torch's modules for garbage as they load takes an eighth of the time.
        gc.disable()
        importlib.import_module("pytest_distparallel.integrations.frameworks.join")
        importlib.import_module("pytest_distparallel.rank.seeds")
        gc.enable()
    return watch


class Collector:
    """A pytest plugin."""

    __name__ = SPAWNED_PLUGIN_NAME

    def __init__(
        self,
        recipe: SpawnRecipe,
        spec: RankSpec,
        link: Link,
        host: int,
        server: int,
        watch: CollectionWatch,
    ) -> None:
        from pytest_distparallel.integrations.frameworks.join import bring_into_world
        from pytest_distparallel.rank import seeds

        self._recipe, self._spec, self._link, self._host = recipe, spec, link, host
        self._orders: SpawnRecipe | WorkerRecipe = recipe
        self._connection = None if server < 0 else socket.socket(fileno=server)
        # The plugin takes this one over, which has seen the earlier plugins load too.
        self.watch = watch
        self._shutdown = Shutdown(link)
        if spec.method != "fork":
            # A conftest.py may make the default group as it loads.
            master_port.provide(spec, link.descriptors.store)
            bring_into_world(spec)
        seeds.seed(variation.import_seed(spec), seeds.ON_THE_CPU)
        self._origin = seeds.Origin.now()
        with self.watch.ignoring():
            self._save_coverage = coverage.start(spec.coverage)
        # The second template of a collection must have all that the first has.
        self._needed = _with_parents(recipe.files)
        self._wanted = self._needed | _with_parents(recipe.all_files * (spec.method == "fork"))
        self._items: list[pytest.Item] = []
        self._errors: list[str] = []

    def run_pytest(self) -> int:
        """Returns only if something has gone wrong."""
        plugins = [self, *map(load_plugin, self._orders.plugins)]
        return pytest.main(list(self._orders.arguments), plugins=plugins)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        for name, value in self._orders.options.items():
            setattr(config.option, name, value)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # pytest's faulthandler plugin has pointed crash reports at stderr.
        self._link.catch_crashes()
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        private_pytest.remove_hooks(session.config, lambda _, plugin: plugin is terminal)
        private_pytest.redirect_terminal(session.config, io.StringIO())

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        session.config.pluginmanager.register(ControllersOrder(self._recipe.parameters))
        return None

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return None if collection_path in self._wanted else True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        is_needed = any(path.as_posix().endswith(report.fspath) for path in self._needed)
        if report.failed and is_needed:
            self._errors.append(f"collecting {report.nodeid} failed:\n{report.longreprtext}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._serve(session)
        yield

    def _serve(self, session: pytest.Session) -> NoReturn:
        from pytest_distparallel.launch.fork_safety import find_hazards
        from pytest_distparallel.launch.template import Template, announce_slow_imports
        from pytest_distparallel.rank.serve import index_tests, serve

        config, spec, link, shutdown = session.config, self._spec, self._link, self._shutdown
        self.watch.stop()
        if self._errors:
            link.send(StartFailed("\n".join(self._errors)))
            shutdown.run()
        link.catch_crashes()
        if self._recipe.worker is not None:
            # Only now: other plugins would take this process for a worker while it starts.
            vars(config)["workerinput"] = self._recipe.worker
        take_warning_filters(self._recipe.warning_filters)
        is_for_one_place, state = spec.method != "fork", random.getstate()
        template = Template(session, self._items, self.watch, self._origin, is_for_one_place)
        shutdown.files_from_import = resources.files_written_since(self.watch.held_before)
        shutdown.unconfigure = unconfigure = functools.partial(private_pytest.unconfigure, config)
        if self._connection:
            hazards = find_hazards(config, self.watch)
            obstacle = hazards.of_any_fork(self._recipe.insists)
            if spec.is_trial and hazards.by_rank:
                obstacle = obstacle or hazards.by_rank
            with self._connection as connection:
                ends = functools.partial(link.abandon, self._recipe.environment), unconfigure
                if not obstacle and leave_server(template, connection, self._host, *ends):
                    # What collection set up must last as long as the server.
                    template.inheritance.hand_down()
                    shutdown.inherit(template.inheritance)
                    announce_slow_imports(link.send)
            link.send(Loaded(obstacle, hazards, checksums(self._items) if spec.is_trial else {}))
        if spec.is_trial:
            shutdown.run()
        if is_for_one_place:
            OrderAnnouncer(config, self._items).announce_to(config, link)
        random.setstate(state)
        tests = index_tests(self._items)
        serve(session, tests, spec, shutdown, template.seeded, self._save_coverage)


def _with_parents(files: list[str]) -> set[Path]:
    return {path for file in map(Path, files) for path in (file, *file.parents)}
