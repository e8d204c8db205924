"""Test ids that are the same from a checkout and from the wheel."""

from __future__ import annotations

import importlib.util
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


SUITES = "suites"


@cache
def bundled_suites() -> Path:
    spec = importlib.util.find_spec("pytest_distparallel.suites")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent.resolve()


def stable_id(node: pytest.Item | pytest.Collector) -> str:
    """pytest's node id, except that a bundled test's starts with `suites/` wherever it lies."""
    file, separator, name = node.nodeid.partition("::")
    return (_bundled_name(node.path) or file) + separator + name


def locate(name: str, root: Path) -> Path:
    """The file or folder that the path part of a stable id stands for."""
    top, _, rest = name.partition("/")
    if top == SUITES and not (root / SUITES).exists():
        return bundled_suites() / rest
    return root / name


def suite_of(test_id: str) -> str:
    """The row of the matrix: a bundled suite, else the test's folder, else its file."""
    file = test_id.partition("::")[0]
    parts = file.split("/")
    if parts[0] == SUITES and len(parts) > 2:
        return parts[1]
    return "/".join(parts[:-1]) or file


@cache
def _bundled_name(path: Path) -> str | None:
    path = path.resolve()
    if not path.is_relative_to(bundled_suites()):
        return None
    return (SUITES / path.relative_to(bundled_suites())).as_posix()
