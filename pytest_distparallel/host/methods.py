"""Choosing a start method, and starting a host with it."""

from __future__ import annotations

import itertools
import os
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from pytest_distparallel.wire.channel import Channel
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
    extra += ["--no-cov"] * manager.has_plugin("_cov")
    arguments = [str(argument) for argument in config.invocation_params.args]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = {name: value for name, value in _NEUTRAL_OPTIONS.items() if name in config.option}
    if "randomly_seed" in config.option:
        options["randomly_seed"] = config.option.randomly_seed
    # Teardown hooks are told of the next test, so a rank needs that one too.
    chosen = set(distributed)
    followers = [after for before, after in itertools.pairwise(session.items) if before in chosen]
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    return SpawnRecipe(
        arguments=[*arguments[:end], *extra, *arguments[end:]],
        directory=str(config.invocation_params.dir),
        import_path=[os.path.abspath(entry) for entry in sys.path],
        files=sorted({str(item.path) for item in (*distributed, *followers)}),
        options=options,
        hash_seed=hash_seed if hash_seed.isdecimal() else "0",
        worker=getattr(config, "workerinput", None),
    )


@dataclass(frozen=True)
class HostProcess:
    pid: int
    # What marks the descendants of its ranks.
    owner: str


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

            return HostProcess(fork_host(session, channel, owner, not_for_host, on_cpu), owner)
        from pytest_distparallel.host.spawn import spawn_host

        return HostProcess(spawn_host(recipe, channel, owner), owner)
    finally:
        channel.close()
