"""Where workers come from: a new interpreter that loads the suite's libraries, and none of it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings

import pytest

from pytest_distparallel.launch import new_interpreter, rank_variables, recipe
from pytest_distparallel.launch.collection_watch import CollectionWatch
from pytest_distparallel.protocol.specs import PluginAddress, WorkerRecipe
from pytest_distparallel.rank import user_code

# Ours, which each worker would import as it unpickles its job.
_JOBS = ("pytest_distparallel.adopt.job", "pytest_distparallel.adopt.spawn_worker")


def main(
    numbers: tuple[int, ...], host: int, server: int, watch: CollectionWatch | None = None
) -> None:
    new_interpreter.main(numbers, host, server, _LibraryLoader, watch)


class _LibraryLoader(new_interpreter.Collector):
    def run_pytest(self) -> int:
        assert self._recipe.workers is not None
        self._orders, self._libraries = self._recipe.workers, self._recipe.workers.libraries
        self._put_variables_back = rank_variables.shut_out_plugins()
        return super().run_pytest()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        self._put_variables_back()
        # Only a fork server gains by it.
        for library in (*self._libraries, *_JOBS) if self._connection else ():
            # The worker that needs it reports any error.
            with warnings.catch_warnings(), contextlib.suppress(Exception, SystemExit):
                warnings.simplefilter("ignore")
                importlib.import_module(library)
        return True


# Those of pytest's options that shape what a worker reports.
_WORKERS_OPTIONS = (
    *("code_highlight", "color", "fulltrace", "showlocals", "tbstyle", "verbose"),
    *("usepdb", "usepdb_cls"),
)


def recipe_for_workers(
    config: pytest.Config, watch: CollectionWatch, device: str | None
) -> WorkerRecipe:
    """Another harness's worker has no conftest.py and no plugin, unless one prepares its device."""
    hooks = config.hook
    preparing = [hooks.pytest_distparallel_load_device, hooks.pytest_distparallel_rank_setup]
    preparing.append(hooks.pytest_distparallel_blocked_threads)
    plugins = {each.plugin: None for hook in preparing for each in hook.get_hookimpls()}
    addresses = filter(None, map(recipe.address_of, plugins))
    foreign: list[PluginAddress] = [
        each for each in addresses if not each.module.startswith("pytest_distparallel.")
    ]
    arguments = ["-c", os.devnull, "--noconftest", "--capture=no", "-p", "no:cacheprovider"]
    arguments += ["-p", "pytest_distparallel.plugin", f"--rootdir={config.rootpath}"]
    arguments += ["-o", f"python_files={' '.join(config.getini('python_files'))}"]
    arguments += [f"--assert={config.getoption('assertmode', 'plain')}"]
    arguments += [f"--dist-device={device}"] * bool(device)
    files = {name: user_code.file_of(module) for name, module in list(sys.modules.items())}
    libraries = [
        name
        for name, file in files.items()
        if file and user_code.is_librarys(file) and name not in watch.earlier_modules
        if name.partition(".")[0] not in sys.stdlib_module_names and "pytest" not in name
    ]
    options = {name: config.getoption(name) for name in _WORKERS_OPTIONS if name in config.option}
    return WorkerRecipe(__name__, arguments, foreign, options, libraries)
