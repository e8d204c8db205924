"""Choosing a start method, and starting a host with it."""

from __future__ import annotations

import itertools
import os
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import pytest

from pytest_distparallel.host.detaching import HostProcess
from pytest_distparallel.internals import of_start_up
from pytest_distparallel.wire import given_plugins, parameters, pytest_variables, warning_filters
from pytest_distparallel.wire.channel import Channel
from pytest_distparallel.wire.rank_variables import Torchrun
from pytest_distparallel.wire.specs import SpawnRecipe

# What a spawned rank must not do a second time, by the name of the option that asks for it.
_NEUTRAL_OPTIONS: dict[str, object] = {
    "cacheclear": False,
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
class Hazards:
    """What would make forked ranks wrong."""

    platform: str = "linux"
    # The device type whose driver collection initialised.
    driver: str | None = None
    native_threads: bool = False
    group_made: bool = False
    # Which variable the user's code read, and where.
    variable_read: tuple[str, str] | None = None
    all_tests: bool = False
    # The name of a Python thread that collection started.
    thread: str | None = None
    # An open file, a socket or memory that a rank cannot make its own.
    shared: str | None = None

    def fatal(self) -> str | None:
        if self.all_tests:
            return "--dist-all gives each rank its variables before conftest.py loads"
        if self.group_made:
            return "collection made a process group"
        return self.driver and f"collection initialised the {self.driver} driver"

    def first(self) -> str | None:
        if fatal := self.fatal():
            return fatal
        if self.variable_read:
            name, place = self.variable_read
            return f"{place} reads {name} during collection, and each rank needs its own answer"
        if self.thread:
            return f"collection started a thread ({self.thread}), which a fork would lose"
        if self.native_threads:
            return "collection started a thread pool (such as OpenMP's), which a fork would lose"
        if self.shared:
            return f"forked ranks would share {self.shared}"
        return "forking is unsafe on macOS" if self.platform == "darwin" else None


@dataclass(frozen=True)
class StartMethod:
    name: str
    spawn_reason: str | None = None
    warning: str | None = None


def choose_start_method(wanted: str | None, hazards: Hazards) -> StartMethod:
    hazard = hazards.first()
    if wanted is None:
        return StartMethod("spawn", hazard) if hazard else StartMethod("fork")
    if wanted == "fork" and hazards.fatal():
        raise pytest.UsageError(f"--dist-start-method=fork: {hazard}; use spawn or auto")
    if wanted == "fork" and hazard:
        return StartMethod("fork", warning=f"ranks are forked as asked, although {hazard}")
    return StartMethod(wanted)


def spawn_recipe(session: pytest.Session, distributed: Sequence[pytest.Item]) -> SpawnRecipe:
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
    )


def start_host(
    session: pytest.Session,
    method: str,
    recipe: SpawnRecipe,
    channel: Channel,
    on_cpu: bool,
    not_for_host: Sequence[Channel] = (),
) -> HostProcess:
    """Start a host that takes over `channel`, which is closed in this process."""
    owner = secrets.token_hex(8)
    try:
        if method == "fork":
            from pytest_distparallel.host.fork import fork_host

            return HostProcess(
                owner, partial(fork_host, session, channel, owner, not_for_host, on_cpu)
            )
        from pytest_distparallel.host.spawn import spawn_host

        if recipe.refusal:
            raise pytest.UsageError(recipe.refusal)
        # Under torchrun each host would hold its rank to an order of its own.
        if Torchrun.detect() is None:
            files = set(recipe.files)
            items = (item for item in session.items if str(item.path) in files)
            recipe = replace(recipe, parameters=parameters.families(session.config, items))
        return HostProcess(owner, partial(spawn_host, recipe, channel, owner))
    finally:
        channel.close()
