"""pytest's hooks and fixtures. Wiring only: every pytest run imports this, so it stays light."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel import hookspecs, rank
from pytest_distparallel.controller import loading, marks
from pytest_distparallel.controller.head_start import HEAD_START, HeadStart
from pytest_distparallel.controller.marks import Guard, OutsideRank
from pytest_distparallel.launch import rank_variables
from pytest_distparallel.launch.collection_watch import COLLECTION_WATCH, CollectionWatch
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.options import MARKER_SIGNATURE, Options, add_options
from pytest_distparallel.protocol import keys
from pytest_distparallel.results import plugin as known_failures
from pytest_distparallel.results.summary import Summary
from pytest_distparallel.sim import plugin as sim_plugin

if TYPE_CHECKING:
    from pytest_distparallel.rank.tmp_paths import SharedFolders
    from pytest_distparallel.world import World

# Subscripted only in annotations: typing's cache would keep the whole session from being finalised.
_OPTIONS: pytest.StashKey[Options] = pytest.StashKey()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    pluginmanager.register(sim_plugin, "distparallel-sim")
    # The earliest moment: the plugins that load after this one may read RANK too.
    if config := pluginmanager.get_plugin("pytestconfig"):
        pluginmanager.register(_world_plugin(config))
        rank_variables.remember_pytests(config)
        spawned: Any = pluginmanager.get_plugin(rank.SPAWNED_PLUGIN_NAME)
        config.stash[COLLECTION_WATCH] = watch = spawned.watch if spawned else CollectionWatch()
        config.add_cleanup(watch.stop)
        config.stash[HEAD_START] = HeadStart(config)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def _is_spawned_rank(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(rank.SPAWNED_PLUGIN_NAME)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    options = Options.read(early_config)
    loading.load_device(early_config, options, _is_spawned_rank(early_config))
    if not _is_spawned_rank(early_config):
        early_config.stash[HEAD_START].begin(options)
    if options.all_tests and not _is_spawned_rank(early_config) and Torchrun.detect() is None:
        from pytest_distparallel.adopt.torchrun_suites import pose_as_first_rank

        pose_as_first_rank(early_config, options)
    yield


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER_SIGNATURE}: run the test on every rank of a world")
    config.stash[_OPTIONS] = options = Options.read(config)
    loading.load_device(config, options, _is_spawned_rank(config))
    loading.check_memory_option(config, options)
    if options.adopt:
        from pytest_distparallel.adopt.plugin import register

        register(config, options)
    if _is_spawned_rank(config):
        return
    config.pluginmanager.register(Guard(options), "distparallel-guard")
    if options.all_tests:
        from pytest_distparallel.adopt.main_blocks import MainBlockHints

        config.pluginmanager.register(MainBlockHints(config, options))
    loaded = loading.loaded_device(config)
    simulated = loaded.type if loaded and loaded.simulated else sim_plugin.inherited_name()
    known_failures.register(config, options, simulated is not None)
    if simulated in sim_plugin.NAMES and options.checks != "off":
        from pytest_distparallel.controller.ordinary_tests import OrdinaryTestChecks

        config.pluginmanager.register(OrdinaryTestChecks(config, options))
    if hasattr(config, "workerinput"):
        return
    config.pluginmanager.register(Summary(config, simulated))
    if config.get_verbosity() > 0:
        from pytest_distparallel.results.summary import Replacements

        config.pluginmanager.register(Replacements(config))
    if os.environ.get("EXPECTTEST_ACCEPT"):
        from pytest_distparallel.integrations.expecttest import SnapshotWriter

        config.pluginmanager.register(SnapshotWriter())
    if (torchrun := Torchrun.detect()) and torchrun.rank > 0:
        from pytest_distparallel.launch.torchrun import HeldOutput

        config.pluginmanager.register(HeldOutput())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks.expand_sizes(metafunc)
    keys.remember_function(metafunc)


def pytest_itemcollected(item: pytest.Item) -> None:
    keys.give_key(item)
    # So that `-m world` selects it.
    if marks.uses_world_fixture(item) and item.get_closest_marker("world") is None:
        item.add_marker("world")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    options, watch = config.stash[_OPTIONS], config.stash[COLLECTION_WATCH]
    head_start = config.stash[HEAD_START]
    if config.option.collectonly or not marks.needs_ranks(session, options):
        watch.stop()
        head_start.call_off()
        # A run that stops here says nothing of what its tests need.
        if not marks.stops_after_collection(session):
            config.add_cleanup(head_start.remember)
        return (yield)
    from pytest_distparallel.controller.session import controlling

    with controlling(session, options, watch):
        config.add_cleanup(head_start.remember)
        return (yield)


def _rank_of(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin(rank.PLUGIN_NAME)


def _world_plugin(config: Any) -> ModuleType:
    """A closure, since asking for `pytestconfig` would add 3% to each small test."""

    @pytest.fixture(scope="session")
    def world() -> World:
        """This rank's place in the world. Using it makes a test distributed."""
        if (this_rank := _rank_of(config)) is None:
            raise OutsideRank(
                "`world` was requested while the test was already running in the pytest process: "
                "name it as an argument, or mark the test with @pytest.mark.world"
            )
        return this_rank.world

    plugin = ModuleType("distparallel-world")
    vars(plugin).update(world=world)
    return plugin


@pytest.fixture
def dist_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A fresh folder for this test, the same on all ranks."""
    if (this_rank := _rank_of(request.config)) is None:
        return request.getfixturevalue("tmp_path_factory").mktemp("shared")
    folder: Path = this_rank.folders.of_the_test
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture
def dist_node_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A fresh folder for this test, which only the ranks of this node share."""
    if (this_rank := _rank_of(request.config)) is None:
        return request.getfixturevalue("tmp_path_factory").mktemp("node")
    folder: Path = this_rank.folders.of_the_node
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def dist_tmp_path_factory(request: pytest.FixtureRequest) -> SharedFolders | pytest.TempPathFactory:
    """Its `mktemp(name)` gives a fresh folder, the same on all ranks."""
    if (this_rank := _rank_of(request.config)) is None:
        return request.getfixturevalue("tmp_path_factory")
    return this_rank.folders


@pytest.fixture(name=marks.SIZE_PARAMETER)
def _size_parameter() -> None:
    """Carries the size of each test that `world(2, 4)` makes."""
