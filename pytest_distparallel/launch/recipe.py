"""Writes down what a new interpreter needs in order to be like the pytest process."""

from __future__ import annotations

import contextlib
import itertools
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.launch import given_plugins, rank_variables
from pytest_distparallel.launch.collection_watch import CollectionWatch
from pytest_distparallel.protocol import keys
from pytest_distparallel.protocol.specs import PluginAddress, SpawnRecipe, WorkerRecipe
from pytest_distparallel.rank import user_code

# What a spawned rank must not do a second time, by the name of the option that asks for it.
_NEUTRAL_OPTIONS: dict[str, object] = {
    "cacheclear": False,
    "clean_alluredir": False,
    "dist": "no",
    "distload": False,
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "numprocesses": 0,
    "pastebin": None,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "tx": [],
    "xmlpath": None,
}
# Those of pytest's options that shape what a worker reports.
_WORKERS_OPTIONS = (
    *("code_highlight", "color", "fulltrace", "showlocals", "tbstyle", "verbose"),
    *("usepdb", "usepdb_cls"),
)


def write_recipe(
    session: pytest.Session,
    distributed: Sequence[pytest.Item],
    watch: CollectionWatch,
    *,
    device: str | None,
    insists: bool,
    on_cpu: bool,
) -> SpawnRecipe:
    config, manager = session.config, session.config.pluginmanager
    # These act before options can be changed in any other way.
    extra = ["--capture=no"] * manager.has_plugin("capturemanager")
    extra += [f"--debug={os.devnull}"] * bool(config.getoption("debug", None))
    extra += ["--no-cov"] * private_pytest.is_measuring_coverage(config)
    arguments = [str(argument) for argument in config.invocation_params.args]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = {name: value for name, value in _NEUTRAL_OPTIONS.items() if name in config.option}
    if "randomly_seed" in config.option:
        options["randomly_seed"] = config.option.randomly_seed
    # Teardown hooks are told of the next test, so a rank needs that one too.
    chosen = set(distributed)
    followers = [after for before, after in itertools.pairwise(session.items) if before in chosen]
    plugins, refusal = given_plugins.addresses(config)
    return SpawnRecipe(
        arguments=[*arguments[:end], *extra, *arguments[end:]],
        plugins=plugins,
        argv=list(sys.argv),
        environment=rank_variables.environment_for_ranks(config),
        warning_filters=warning_filters(),
        directory=str(config.invocation_params.dir),
        import_path=[os.path.abspath(entry) for entry in sys.path],
        files=sorted({str(item.path) for item in (*distributed, *followers)}),
        all_files=keys.collected_files(config),
        options=options,
        worker=getattr(config, "workerinput", None),
        refusal=refusal,
        insists=insists,
        on_cpu=on_cpu,
        workers=_for_workers(config, watch, device),
    )


def _for_workers(config: pytest.Config, watch: CollectionWatch, device: str | None) -> WorkerRecipe:
    """Another harness's worker has no conftest.py and no plugin, unless one prepares its device."""
    hooks = config.hook
    preparing = [hooks.pytest_distparallel_load_device, hooks.pytest_distparallel_rank_setup]
    preparing.append(hooks.pytest_distparallel_blocked_threads)
    plugins = {each.plugin: None for hook in preparing for each in hook.get_hookimpls()}
    addresses = filter(None, map(given_plugins.address_of, plugins))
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
    return WorkerRecipe(arguments, foreign, options, libraries)


def warning_filters() -> list[tuple[Any, ...]]:
    return list(_categories_by_filter())


def take_warning_filters(theirs: Sequence[Sequence[Any]]) -> None:
    """Take another process's filters. Those that only this one has keep their precedence."""
    own, others = _categories_by_filter(), [tuple(each) for each in theirs]
    warnings.resetwarnings()
    for entry in [*(each for each in own if each not in others), *others]:
        action, message, name, module, line = entry
        # Nothing here can raise a warning whose class cannot be imported.
        with contextlib.suppress(Exception):
            category = own.get(entry) or pkgutil.resolve_name(name)
            warnings.filterwarnings(action, message, category, module, line, append=True)


def _categories_by_filter() -> dict[tuple[Any, ...], type[Warning]]:
    found = {}
    for action, message, categories, module, line in warnings.filters:
        for category in categories if isinstance(categories, tuple) else [categories]:
            name = f"{category.__module__}:{category.__qualname__}"
            found[action, _pattern(message), name, _pattern(module), line] = category
    return found


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    if isinstance(matcher, str):
        return rf"{re.escape(matcher)}\Z"
    return matcher.pattern if matcher else ""
