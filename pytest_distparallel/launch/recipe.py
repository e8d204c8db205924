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
from pytest_distparallel.protocol import keys
from pytest_distparallel.protocol.specs import SpawnRecipe, WorkerRecipe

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


def write_recipe(
    session: pytest.Session,
    distributed: Sequence[pytest.Item],
    *,
    workers: WorkerRecipe | None,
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
        workers=workers,
    )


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
