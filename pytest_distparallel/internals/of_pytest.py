"""Private names of pytest and pluggy. tests/internals/test_internals.py fails when one moves."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import pytest
from _pytest import runner, skipping


def run_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    runner.runtestprotocol(item, nextitem=nextitem)


def set_up_scopes(session: pytest.Session) -> list[Any]:
    """The collectors whose fixtures are set up in this process, outermost first."""
    return list(session._setupstate.stack)


def leave_scopes(session: pytest.Session, keep: Any) -> None:
    """Tear down all that is set up except the node `keep` and its ancestors."""
    session._setupstate.teardown_exact(keep)


def skip_reason(item: pytest.Item) -> str | None:
    skip = skipping.evaluate_skip_marks(item)
    return skip.reason if skip else None


def expected_failure(item: pytest.Item) -> skipping.Xfail | None:
    return skipping.evaluate_xfail_marks(item)


def fixture_definitions(item: pytest.Item, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    """The definitions of a fixture that an item uses, the closest last."""
    info = getattr(item, "_fixtureinfo", None)
    return info.name2fixturedefs.get(name, ()) if info else ()


def request_of(item: pytest.Function) -> pytest.FixtureRequest:
    return item._request


def temp_path_factory(config: pytest.Config) -> pytest.TempPathFactory | None:
    return getattr(config, "_tmp_path_factory", None)


def move_basetemp(factory: pytest.TempPathFactory, folder: Path) -> None:
    factory._given_basetemp = folder
    factory._basetemp = None


def remove_hooks(config: pytest.Config, unwanted: Callable[[str, object], bool]) -> None:
    """Drop single hook implementations, leaving their plugins and fixtures registered."""
    for name, caller in vars(config.pluginmanager.hook).items():
        for implementation in caller.get_hookimpls():
            if unwanted(name, implementation.plugin):
                caller._remove_plugin(implementation.plugin)


def redirect_terminal(config: pytest.Config, stream: TextIO) -> TextIO | None:
    """Point the terminal reporter at another stream, and return the one it had."""
    if not config.pluginmanager.has_plugin("terminalreporter"):
        return None
    writer = config.get_terminal_writer()
    previous, writer._file = writer._file, stream
    return previous


def abandon_capture(config: pytest.Config) -> None:
    """In a forked process, stop capturing without touching the files shared with the parent."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    if manager is None or manager._global_capturing is None:
        return
    capturing = manager._global_capturing
    for capture, descriptor in ((capturing.out, 1), (capturing.err, 2)):
        # Logging handlers made during collection still write to the capture file.
        with contextlib.suppress(AttributeError, OSError):
            os.dup2(descriptor, capture.tmpfile.fileno(), inheritable=False)
    # Dropping them would close their files, with a warning that -W error makes a failure.
    config.stash[pytest.StashKey[object]()] = capturing.in_, capturing.out, capturing.err
    capturing.in_ = capturing.out = capturing.err = None
    config.option.capture = manager._method = "no"
