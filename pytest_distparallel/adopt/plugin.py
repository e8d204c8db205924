"""--dist-adopt: registers the adapters, and answers the controller for them."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_distparallel.adopt import deepspeed, pytorch, spawn
from pytest_distparallel.adopt.collection import LAUNCHER_NAME, is_adopted
from pytest_distparallel.adopt.summary import Summary
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.controller.adoption import ADOPTION, Adoption
from pytest_distparallel.devices import FORK_SAFE_VARIABLES
from pytest_distparallel.launch.collection_watch import COLLECTION_WATCH
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.options import Options

if TYPE_CHECKING:
    from pytest_distparallel.controller.dispatch import Dispatcher
    from pytest_distparallel.devices import Selection
    from pytest_distparallel.integrations.timeout import TimeoutGuard
    from pytest_distparallel.protocol.specs import WorkerRecipe

_VARIABLES = Patch(
    Where.ADOPTION,
    "`PYTORCH_NVML_BASED_CUDA_CHECK`, if it is unset",
    "The harnesses ask for a device at import, which would rule out a fork",
)


def register(config: pytest.Config, options: Options) -> None:
    for name, value in FORK_SAFE_VARIABLES.items():
        config.add_cleanup(_VARIABLES.set_item(os.environ, name, os.environ.get(name, value)))
    adapters = pytorch.PerTest(), pytorch.PerClass(), deepspeed.Adapter(), spawn.Adapter(config)
    for adapter in adapters:
        config.pluginmanager.register(adapter)
    config.pluginmanager.register(Summary())
    config.stash[ADOPTION] = _Adoption(config, options)


class _Adoption(Adoption):
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config, self._options = config, options
        self._watch = config.stash[COLLECTION_WATCH]

    def has_adopted(self, item: pytest.Item) -> bool:
        return is_adopted(item)

    def may_adopt_any_test(self) -> bool:
        """Any of them might call torch's `spawn`."""
        has_torch = "torch" in sys.modules or importlib.util.find_spec("torch") is not None
        return has_torch and Torchrun.detect() is None

    def recipe_for_workers(self) -> WorkerRecipe:
        from pytest_distparallel.adopt.worker_template import recipe_for_workers

        return recipe_for_workers(self._config, self._watch, self._options.device)

    def start(
        self,
        sizes: Mapping[pytest.Item, int],
        dispatcher: Dispatcher,
        selection: Selection,
        timeouts: TimeoutGuard,
        stack: ExitStack,
    ) -> None:
        from pytest_distparallel.adopt.launcher import Launcher
        from pytest_distparallel.adopt.watched_tests import WatchedTests
        from pytest_distparallel.controller.plan import check_level

        plugins: dict[str, object] = {}
        if watch := dispatcher.scheduler.watch:
            checks = check_level(None, selection, self._options)
            environment = dispatcher.pools.new_ranks.environment
            watched = WatchedTests(watch, self._options, checks, environment)
            # Before the launcher notes the environment that workers have.
            watched.install(stack)
            plugins["distparallel-watched"] = watched
        if sizes or self.may_adopt_any_test():
            kept = self._watch.read_by_libraries()
            launcher = Launcher(sizes, dispatcher, selection, self._options, kept, timeouts)
            plugins = {LAUNCHER_NAME: launcher} | plugins
        # The last to be registered has the last word on a report.
        for name, plugin in plugins.items():
            self._config.pluginmanager.register(plugin, name)
