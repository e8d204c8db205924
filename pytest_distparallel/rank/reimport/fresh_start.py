"""Takes a rank back to before the suite was imported."""

from __future__ import annotations

import copy
import importlib.util
import os
import sys
from collections.abc import Collection, Iterable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from pytest_distparallel.internals import of_modules
from pytest_distparallel.rank.jobs import CannotReimport
from pytest_distparallel.rank.reimport import import_switches
from pytest_distparallel.rank.reimport.history import ImportHistory


def start_afresh(history: ImportHistory, changed_variables: Collection[str]) -> None:
    """Call it once the worker's variables are in place."""
    stale = {name for name, value in history.suite_variables if os.environ.get(name) != value}
    stale |= (history.library_readers.keys() & changed_variables) - history.lasting_reads
    for patch in reversed(history.patches):
        patch.undo()
    # What the rank has set for itself, such as its thread count, stays.
    now = import_switches.read(history.switches)
    flipped = {name for name, value in history.last.items() if value == now[name]}
    switches = [s for s in history.switches if s.name in flipped and not s.is_random_state]
    import_switches.write(switches, history.untouched)
    readers = [module for name in stale for module in history.library_readers.get(name, ())]
    sys.meta_path.insert(0, _Reimporter(history, [*history.suite_modules, *readers], stale))


class _Reimporter(MetaPathFinder, Loader):
    """Runs each of these modules again when it is first imported, in the test's body too."""

    def __init__(self, history: ImportHistory, modules: Iterable[str], stale: set[str]) -> None:
        self._history, self._stale = history, stale
        self._old: dict[str, ModuleType] = {}
        # Submodules first, while their packages can still be found.
        for name in sorted(set(modules), reverse=True):
            spec = of_modules.namespace_of(sys.modules.get(name)).get("__spec__")
            if spec and spec.name == name and (spec.origin or ".py").endswith(".py"):
                self._old[name] = of_modules.remove_module(name)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        # A reload is left to the usual finders.
        if name not in self._old or target is not None:
            return None
        spec = copy.copy(self._old[name].__spec__)
        assert spec is not None
        spec.loader = self
        return spec

    def exec_module(self, placeholder: ModuleType) -> None:
        """An import gives whatever this leaves in `sys.modules`."""
        __tracebackhide__ = True
        name = placeholder.__name__
        old = self._old.pop(name)
        spec = old.__spec__
        assert spec is not None
        new = importlib.util.module_from_spec(spec)
        of_modules.put_module(name, new)
        try:
            with of_modules.backend_flags_unfrozen():
                if spec.loader:
                    spec.loader.exec_module(new)
        except Exception as error:
            # Libraries stay loaded, and may refuse to have the same thing registered twice.
            cause = f"importing {name} again raises {type(error).__name__}: {error}".splitlines()[0]
            if self._stale:
                # Ranks that are kept must give the next job the same answer.
                self._old[name] = old
                if isinstance(error, CannotReimport):
                    raise
                changed = min(self._stale)
                raise CannotReimport(
                    f"{changed} was changed after it was read, and {cause}"
                ) from error
            print(f"distparallel: {cause}; its first import stands", file=sys.stderr)
            of_modules.put_module(name, old)
            effects = self._history.effects[name]
            import_switches.write(self._history.switches, effects.switches)
            for patch in effects.patches:
                patch.apply()
