"""--dist-all: points a file that makes its process group under `__main__` to `distparallel run`."""

from __future__ import annotations

import ast
import os
import re
import shlex
import warnings
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.controller.reports import notify
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import RunFacts

_MAKERS = {"init_process_group", "init_device_mesh", "init_distributed"}
# A script that starts its own workers is not one for torchrun.
_LAUNCHERS = {"spawn", "start_processes", "Process", "elastic_launch"}
_OF_LIBRARIES = {*_MAKERS, *_LAUNCHERS, "fixture"}
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_CALLED_BY_PYTEST = re.compile(r"[Tt]est|setUpModule|setup_(module|function)")
# The error itself, and not a line of source or another message that quotes it.
_NO_GROUP = re.compile(
    r"^(E +|ranks? [\d, -]+: )?(Value|Runtime)Error: "
    r"(Default process group has not been initialized|Need to initialize default process group)",
    re.MULTILINE,
)


class MainBlockHints:
    """A pytest plugin. It acts where tests are collected, which under xdist is in the workers."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        # This process poses as a rank, unless torchrun has made it one.
        self._size = options.world_size or os.environ.get("WORLD_SIZE", "1")
        self._without_tests: set[Path] = set()
        self._items: dict[str, pytest.Item] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed or any(isinstance(node, pytest.Item) for node in report.result):
            self._without_tests.discard(collector.path)
        elif isinstance(collector, pytest.Module):
            self._without_tests.add(collector.path)
        return report

    def pytest_collection_modifyitems(self) -> None:
        # --last-failed makes the files that it passes over look empty.
        if not self._config.getoption("lf", False):
            for path in filter(_is_script, sorted(self._without_tests)):
                notify(self._config, self._hint(path, self._size, "has no tests, and "))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._items = {item.nodeid: item for item in session.items}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        item = self._items.get(report.nodeid)
        if report.failed and item and (facts := RunFacts.of(report)):
            longrepr: Any = report.longrepr
            # Under --tb=no this is all that has the error.
            headline = getattr(getattr(longrepr, "reprcrash", None), "message", "")
            lacks_group = _NO_GROUP.search(f"{headline}\n{report.longreprtext}")
            if lacks_group and _is_script(item.path) and not _has_group_fixture(item):
                hint = self._hint(item.path, facts.world_size)
                if hasattr(longrepr, "addsection"):
                    longrepr.addsection("hint", hint)
                else:
                    report.longrepr = f"{longrepr}\n\n{hint}"
        yield

    def _hint(self, path: Path, size: int | str, also: str = "") -> str:
        file = os.path.relpath(path, self._config.invocation_params.dir)
        return (
            f"{file} {also}makes its process group only under "
            '`if __name__ == "__main__":`, which pytest does not run. Run it as a script:\n'
            f"  distparallel run -- torchrun --nproc-per-node={size} {shlex.quote(file)}"
        )


def _has_group_fixture(item: pytest.Item) -> bool:
    """Such as one of a conftest.py, which the file's source does not show."""
    return any(
        _MAKERS.intersection(fixture.func.__code__.co_names)
        for name in getattr(item, "fixturenames", ())
        for fixture in private_pytest.fixture_definitions(item, name)[-1:]
        if hasattr(fixture.func, "__code__")
    )


def _is_script(path: Path) -> bool:
    try:
        # The file's warnings were given when it was imported.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return makes_group_only_under_main(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False


def makes_group_only_under_main(source: str | bytes) -> bool:
    """Follows the file's own functions and classes by name, and no other file's."""
    tree = ast.parse(source)
    under_main: set[str] = set()
    elsewhere: set[str] = set()
    uses: dict[str, set[str]] = {}
    for node in tree.body:
        if isinstance(node, ast.If) and _is_guard(node.test):
            under_main |= _names_in(node.body)
            elsewhere |= _names_in(node.orelse)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            uses.setdefault(node.name, set()).update(_names_in([node]))
            if _is_for_pytest(node):
                elsewhere.add(node.name)
        else:
            elsewhere |= _names_in([node])
    defined = set(uses)
    for alias in ast.walk(tree):
        if isinstance(alias, ast.alias) and alias.asname:
            uses.setdefault(alias.asname, set()).add(alias.name)
    under_main = _reached(under_main, uses)
    # What the block does not use may be a test under another naming rule.
    elsewhere = _reached(elsewhere | (defined - under_main), uses)
    return bool(under_main & _MAKERS) and not (elsewhere & _MAKERS or under_main & _LAUNCHERS)


def _is_guard(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_guard, test.values))
    return ast.unparse(test) in _GUARDS


def _is_for_pytest(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    if _CALLED_BY_PYTEST.match(node.name) or "fixture" in _names_in(node.decorator_list):
        return True
    return isinstance(node, ast.ClassDef) and any("Test" in name for name in _names_in(node.bases))


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name):
            names.add(node.id)
        # With a dot, since `unittest.main` is not the file's `main`.
        elif isinstance(node, ast.Attribute):
            names.add(node.attr if node.attr in _OF_LIBRARIES else f".{node.attr}")
    return names


def _reached(start: set[str], uses: Mapping[str, set[str]]) -> set[str]:
    reached: set[str] = set()
    while new := start - reached:
        reached |= new
        start = {used for name in new for used in uses.get(name, ())}
    return reached
