"""What the suite's own modules change, and which variables they read, while pytest collects."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel.internals import of_modules, of_python
from pytest_distparallel.rank.reimport.suite import Suite

if TYPE_CHECKING:
    from pytest_distparallel.rank.switches import Switch

PLUGIN_NAME = "distparallel-import-history"


@dataclass
class Effects:
    # By name.
    switches: dict[str, Any] = field(default_factory=dict)
    patches: list[of_modules.Patch] = field(default_factory=list)


@dataclass(frozen=True)
class _Import:
    module: str
    is_suites: bool
    # What a library's import leads to, or a standard module's, is part of the import around it.
    is_own_step: bool


class ImportHistory:
    """A pytest plugin. Each step of collection is the suite's, a library's, or pytest's own."""

    def __init__(self, config: pytest.Config) -> None:
        self._suite = Suite(config.getini("python_files"))
        self._thread: int | None = threading.get_ident()
        self._under_way: list[_Import] = []
        self._is_looking = False
        self._earlier_modules = set(sys.modules)
        self._in_libraries: set[str] = set()
        self._namespaces = of_modules.Namespaces()
        self._variables = of_python.variables()
        self.last: dict[str, Any] = {}
        self._when_closed: list[Callable[[], None]] = []
        self.switches: list[Switch] = []
        # The switches as libraries alone would have left them.
        self.untouched: dict[str, Any] = {}
        self.effects: dict[str, Effects] = defaultdict(Effects)
        # Oldest first.
        self.patches: list[of_modules.Patch] = []
        self.suite_modules: list[str] = []
        # Each variable with the value that the suite read, or gave it.
        self.suite_variables: set[tuple[str, str | None]] = set()
        # For each variable, the library modules that read it and that only the suite imports.
        self.library_readers: dict[str, set[str]] = defaultdict(set)
        # The variables of which a library would keep the old value.
        self.lasting_reads: set[str] = set()
        self._end_step()
        of_python.watch_imports(self._begin_import, self._end_import)

    def when_closed(self, action: Callable[[], None]) -> None:
        if self._thread is None:
            action()
        else:
            self._when_closed.append(action)

    def is_looking(self) -> bool:
        return self._is_looking and threading.get_ident() == self._thread

    def note_read(self, name: str, reader: str) -> bool:
        """Whether importing again would repeat this read, by a function of module `reader`."""
        if threading.get_ident() != self._thread:
            return False
        current = self._under_way[-1] if self._under_way else None
        with self._looking():
            is_in_library = current and current.module in self._in_libraries
            if not is_in_library and self._is_suites(reader):
                self.suite_variables.add((name, os.environ.get(name)))
                return True
        if current and current.is_own_step and current.module == reader:
            self.library_readers[name].add(reader)
            return True
        return False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        self.close()

    def close(self) -> None:
        if self._thread is None:
            return
        self._end_step()
        self._thread = None
        # Not from the imports seen: under --import-mode=importlib, pytest loads files itself.
        self.suite_modules = list(filter(self._is_suites, list(sys.modules)))
        readers = set().union(*self.library_readers.values())
        lasting = set(filter(self._may_serve_a_library, readers))
        self.lasting_reads = {name for name, by in self.library_readers.items() if by & lasting}
        self._namespaces = of_modules.Namespaces()
        for action in self._when_closed:
            action()

    def _is_suites(self, module: str) -> bool:
        is_known = module in self._earlier_modules or module in self._in_libraries
        return not is_known and self._suite.has(module)

    def _may_serve_a_library(self, module: str) -> bool:
        """Importing what is loaded leaves no trace, so a mention in a later library counts."""
        if module not in sys.modules:
            return False
        if _source_of(module) is None or "__path__" in of_modules.namespace_of(sys.modules[module]):
            return True
        loaded, name = list(sys.modules), module.rpartition(".")[2].encode()
        later = set(loaded[loaded.index(module) + 1 :]) - set(self.suite_modules)
        mention = re.compile(rb"\b%b\b" % re.escape(name))
        return any(
            name in text and mention.search(text) for text in filter(None, map(_source_of, later))
        )

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """Our own imports and reads are no part of the history."""
        self._is_looking = True
        try:
            yield
        finally:
            self._is_looking = False

    def _is_watching(self) -> bool:
        return threading.get_ident() == self._thread and not self._is_looking

    def _step(self) -> _Import | None:
        return next((each for each in reversed(self._under_way) if each.is_own_step), None)

    def _begin_import(self, module: str) -> None:
        if not self._is_watching():
            return
        step = self._step()
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        with self._looking():
            is_suites = (step is None or step.is_suites) and self._suite.has(module)
        is_own_step = is_suites or not (is_standard or (step and not step.is_suites))
        if is_own_step:
            self._end_step()
        if not is_suites:
            self._in_libraries.add(module)
        self._under_way.append(_Import(module, is_suites, is_own_step))

    def _end_import(self) -> None:
        if not self._is_watching():
            return
        done, step = self._under_way[-1], self._step()
        if done.is_own_step or done.module == "torch":
            self._end_step()
        elif step and step.is_suites:
            self._namespaces.add_new_modules()
        self._under_way.pop()

    def _end_step(self) -> None:
        with self._looking():
            changes, patches = self._changed_switches(), self._namespaces.patches()
            self._namespaces.add_new_modules()
        variables, self._variables = self._variables, of_python.variables()
        step = self._step()
        if step is None:
            # A hook in conftest.py has run, or one of a plugin, whose patches a rank may need.
            files = {
                _file_of(name) for name in list(sys.modules) if patches and self._is_suites(name)
            }
            patches = [p for p in patches if of_modules.file_of(p.after) in files - {None}]
        elif step.is_suites:
            self.effects[step.module].switches.update(changes)
            self.effects[step.module].patches += patches
            for name, value in self._variables.items() - variables.items():
                self.suite_variables.add((os.fsdecode(name), os.fsdecode(value)))
        else:
            self.untouched.update(changes)
            return
        self.patches += patches

    def _changed_switches(self) -> dict[str, Any]:
        # torch is not imported for this: conftest.py may set variables for it first.
        is_loading = any(each.module == "torch" for each in self._under_way[:-1])
        if "torch" not in sys.modules or is_loading:
            return {}
        from pytest_distparallel.rank.reimport.import_switches import read, switches_of_imports

        if not self.switches:
            self.switches = list(switches_of_imports())
            self.last = read(self.switches)
            self.untouched.update(self.last)
        before, self.last = self.last, read(self.switches)
        return {name: value for name, value in self.last.items() if value != before[name]}


def _file_of(module: str) -> str | None:
    return of_modules.namespace_of(sys.modules.get(module)).get("__file__")


def _source_of(module: str) -> bytes | None:
    file = _file_of(module)
    with contextlib.suppress(OSError):
        return Path(file).read_bytes() if file and file.endswith(".py") else None
    return None
