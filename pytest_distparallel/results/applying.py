"""Applying known failures to a session's tests, and finding the entries that match none."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from pytest_distparallel.outcomes import KNOWN_FAILURE_PREFIX
from pytest_distparallel.results.ids import bundled_suites, locate, stable_id
from pytest_distparallel.results.known_failures import KnownFailure, Patterns

_NARROWING_OPTIONS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def mark(
    items: Sequence[pytest.Item],
    entries: Sequence[KnownFailure],
    world_sizes: Mapping[pytest.Item, int],
) -> dict[pytest.Item, list[KnownFailure]]:
    """Add skip and xfail markers. Returns the entries that expect each test to fail."""
    patterns = Patterns(entries)
    expected = {}
    for item in items:
        size = world_sizes.get(item)
        matches = [entry for entry in patterns.matching(stable_id(item)) if entry.holds_at(size)]
        if skips := [entry for entry in matches if entry.outcome == "skip"]:
            item.add_marker(pytest.mark.skip(reason=KNOWN_FAILURE_PREFIX + skips[0].reason))
        elif matches:
            # Not strict: a test that passes is reported as passed, and its entry as stale.
            reason = KNOWN_FAILURE_PREFIX + matches[0].reason
            item.add_marker(pytest.mark.xfail(reason=reason, strict=False))
            expected[item] = matches
    return expected


def unmatched(
    session: pytest.Session, entries: Sequence[KnownFailure], uncollected: Sequence[Path]
) -> list[KnownFailure]:
    """The entries that match no test, although the run held all the tests they could mean.

    `uncollected` are the files and folders whose collection was skipped or failed.
    """
    config = session.config
    if any(config.getoption(name, None) for name in _NARROWING_OPTIONS):
        return []
    if any("::" in argument for argument in config.args):
        return []
    patterns = Patterns(entries)
    matched = {entry for item in session.items for entry in patterns.matching(stable_id(item))}
    files = {item.path for item in session.items}
    visited = {place for file in files for place in (file, *file.parents)}
    everything = (
        config.args_source is pytest.Config.ArgsSource.TESTPATHS
        or session.isinitpath(config.rootpath)
        or session.isinitpath(bundled_suites())
    )

    def searched(entry: KnownFailure) -> bool:
        path = locate(entry.place, config.rootpath)
        # Path.exists raises if the name is longer than a file's can be.
        exists = bool(entry.place) and os.path.exists(path)
        if exists and path not in visited:
            return False
        if any(not entry.place or gap.is_relative_to(path) for gap in uncollected):
            return False
        if any(session.isinitpath(place) for place in (path, *path.parents)):
            return True
        return everything and not exists

    return [entry for entry in entries if entry not in matched and searched(entry)]
