"""Choosing a start method, and writing down what ranks that collect for themselves need."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pytest

from pytest_distparallel.devices import FORK_SAFE_VARIABLES
from pytest_distparallel.host.hazards import Hazards
from pytest_distparallel.internals import of_start_up
from pytest_distparallel.wire import given_plugins, parameters, pytest_variables, warning_filters
from pytest_distparallel.wire.rank_variables import Torchrun
from pytest_distparallel.wire.specs import SpawnRecipe

# What a spawned rank must not do a second time, by the name of the option that asks for it.
_NEUTRAL_OPTIONS: dict[str, object] = {
    "cacheclear": False,
    "clean_alluredir": False,
    "debug": None,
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


@dataclass(frozen=True)
class StartMethod:
    name: str
    # Why `auto` did not choose fork.
    reason: str | None = None
    warning: str | None = None


def choose_start_method(wanted: str | None, hazards: Hazards) -> StartMethod:
    remaining = hazards.in_a_server()
    if wanted is None:
        if hazard := remaining.first():
            return StartMethod("spawn", hazard)
        return StartMethod("forkserver" if hazards.first() else "fork", hazards.first())
    if wanted == "spawn":
        return StartMethod(wanted)
    if wanted == "forkserver":
        if hazards.platform != "linux":
            raise pytest.UsageError("--dist-start-method=forkserver needs Linux; use spawn or auto")
        hazards = remaining
    if hazard := hazards.fatal():
        raise pytest.UsageError(f"--dist-start-method={wanted}: {hazard}; use spawn or auto")
    hazard = hazards.first()
    return StartMethod(wanted, warning=hazard and f"ranks are forked as asked, although {hazard}")


def spawn_recipe(
    session: pytest.Session, distributed: Sequence[pytest.Item], method: StartMethod, on_cpu: bool
) -> SpawnRecipe:
    config, manager = session.config, session.config.pluginmanager
    # These two act before options can be changed in any other way.
    extra = ["--capture=no"] * manager.has_plugin("capturemanager")
    extra += ["--no-cov"] * of_start_up.is_measuring_coverage(config)
    arguments = [str(argument) for argument in config.invocation_params.args]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = {name: value for name, value in _NEUTRAL_OPTIONS.items() if name in config.option}
    if "randomly_seed" in config.option:
        options["randomly_seed"] = config.option.randomly_seed
    # Teardown hooks are told of the next test, so a rank needs that one too.
    chosen = set(distributed)
    followers = [after for before, after in itertools.pairwise(session.items) if before in chosen]
    environment = pytest_variables.environment_for_ranks(config)
    if not environment.get("PYTHONHASHSEED", "").isdecimal():
        # One hash seed, so that sets come out in one order on all ranks.
        environment["PYTHONHASHSEED"] = "0"
    if method.name == "forkserver":
        environment = FORK_SAFE_VARIABLES | environment
    plugins, refusal = given_plugins.addresses(config)
    return SpawnRecipe(
        arguments=[*arguments[:end], *extra, *arguments[end:]],
        plugins=plugins,
        argv=list(sys.argv),
        environment=environment,
        warning_filters=warning_filters.current(),
        directory=str(config.invocation_params.dir),
        import_path=[os.path.abspath(entry) for entry in sys.path],
        files=sorted({str(item.path) for item in (*distributed, *followers)}),
        options=options,
        worker=getattr(config, "workerinput", None),
        refusal=refusal,
        method=method.name,
        insists=method.reason is None,
        on_cpu=on_cpu,
    )


def with_parameters(recipe: SpawnRecipe, session: pytest.Session) -> SpawnRecipe:
    """For ranks that do collect. Raises UsageError if they would not be like this process."""
    if recipe.refusal:
        raise pytest.UsageError(recipe.refusal)
    # Under torchrun each host would hold its rank to an order of its own.
    if Torchrun.detect() is not None:
        return recipe
    files = set(recipe.files)
    items = (item for item in session.items if str(item.path) in files)
    return replace(recipe, parameters=parameters.families(session.config, items))
