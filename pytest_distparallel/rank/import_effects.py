"""A module that a test imports stays imported, so what it set up as it loaded must stay too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_distparallel.compat import private_python, private_torch
from pytest_distparallel.compat.originals import sys, threading
from pytest_distparallel.rank.baseline import Baseline, State, changes_between, read_state
from pytest_distparallel.rank.switches import Switch


@dataclass(eq=False)
class _Import:
    """One import, with all those that it leads to."""

    switches: Sequence[Switch]
    state_before: State
    threads_before: set[threading.Thread]
    modules: list[str] = field(default_factory=list)
    depth: int = 0


class ImportEffects:
    def __init__(self, baseline: Baseline, switches: Sequence[Switch]) -> None:
        self._baseline, self._switches = baseline, switches
        self._main = threading.get_ident()
        self._under_way: dict[int, _Import] = {}
        self._kept: list[_Import] = []
        # Those that imports have started.
        self.threads: set[threading.Thread] = set()
        private_torch.hide_from_compiler(ImportEffects._begin)
        private_torch.hide_from_compiler(ImportEffects._end)
        private_python.watch_imports(self._begin, self._end)

    def drop_those_of_removed_modules(self) -> None:
        """Also of imports that failed. The next import of such a module runs it again."""
        for kept in list(self._kept):
            if not any(module in sys.modules for module in kept.modules):
                self._kept.remove(kept)
                self._baseline.drop(kept)

    def _begin(self, module: str) -> None:
        thread = threading.get_ident()
        if thread not in self._under_way:
            # On another thread, many switches are that thread's own, and some would start a device.
            switches = self._switches if thread == self._main else []
            before = read_state(switches), private_python.listed_threads()
            self._under_way[thread] = _Import(switches, *before)
        self._under_way[thread].modules.append(module)
        self._under_way[thread].depth += 1

    def _end(self) -> None:
        thread = threading.get_ident()
        done = self._under_way[thread]
        done.depth -= 1
        if done.depth:
            return
        del self._under_way[thread]
        self.threads |= private_python.listed_threads() - done.threads_before
        before = done.state_before
        changes = changes_between(before, read_state(done.switches))
        # What the test had changed already is still the test's, or its value would leak.
        usual = self._baseline.state
        changes = {name: changes[name] for name in changes if before.get(name) == usual.get(name)}
        if changes:
            self._kept.append(done)
            self._baseline.keep(done, changes)
