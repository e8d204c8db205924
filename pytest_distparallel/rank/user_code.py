"""Tells the user's modules and native libraries from others. Every pytest run imports this."""

from __future__ import annotations

import functools
import os
import sys
from itertools import chain, islice
from types import ModuleType

from pytest_distparallel.compat.private_python import namespace_of
from pytest_distparallel.devices import VENDORS_PACKAGES
from pytest_distparallel.protocol import proc
from pytest_distparallel.protocol.stacks import is_test_file, is_users

_SYSTEM = ("/lib/", "/lib64/", "/usr/", "/opt/")
_PROJECT = os.getcwd() + os.sep
# The installed folders that torch's own libraries come from, numpy's among them.
_TORCHS = ("torch", "functorch", "numpy", "triton", *VENDORS_PACKAGES)
# Linkers put the names that a library imports near its start.
_SYMBOLS_SIZE = 1 << 22


def is_librarys(file: str) -> bool:
    """A file of tests is no library's even if it is installed, as torch's distributed_test is."""
    is_suites = os.path.basename(file) == "conftest.py" or is_test_file(file)
    return not (is_suites or is_users(file))


def file_of(module: object) -> str | None:
    file = namespace_of(module).get("__file__")
    return file if isinstance(file, str) else None


class SuiteModules:
    """A template sorts its modules once. A fork that looked at each would copy all their pages."""

    def __init__(self) -> None:
        self._names: list[str] = []
        # How many entries of `sys.modules` have been sorted, and the last of them.
        self._seen, self._last = 0, ("", id(None))

    def catch_up(self) -> None:
        # Begun and read in one step, between which no other thread can import.
        entries = chain.from_iterable(map(reversed, [sys.modules.items()]))
        new = list(islice(entries, max(len(sys.modules) - self._seen + 1, 0)))[::-1]
        if new and (new[0][0], id(new[0][1])) == self._last:
            del new[0]
        else:
            # An earlier one has been removed or moved.
            self._names, self._seen, new = [], 0, list(sys.modules.items())
        self._names += [name for name, module in new if name != "__main__" and _is_suites(module)]
        if new:
            self._seen, self._last = self._seen + len(new), (new[-1][0], id(new[-1][1]))

    def find(self) -> list[ModuleType]:
        """In the order of their imports."""
        self.catch_up()
        modules = map(sys.modules.get, self._names)
        return [module for module in modules if module is not None and _is_suites(module)]


def _is_suites(module: object) -> bool:
    return is_users(file_of(module) or "<none>")


def native_libraries() -> list[str]:
    """Those in this process that are not the system's, Python's, torch's or ours."""
    names = {name for _, permissions, name in proc.memory_maps() if "x" in permissions}
    # By its file's name: as a rank ends, its module has been emptied with the suite's.
    ours = {name for name in names if os.path.basename(name).startswith("distparallel")}
    return sorted(name for name in names - ours if ".so" in name and _is_foreign(name))


@functools.cache
def _is_foreign(library: str) -> bool:
    _, is_installed, rest = library.rpartition("-packages/")
    if is_installed:
        return rest.partition("/")[0].partition(".")[0] not in _TORCHS
    pythons = [os.path.realpath(prefix) + "/lib" for prefix in (sys.base_prefix, sys.prefix)]
    is_systems = library.startswith(_SYSTEM) and not library.startswith(_PROJECT)
    return is_users(library) and not (is_systems or library.startswith(tuple(pythons)))


@functools.cache
def may_have_destructors(library: str) -> bool:
    """An installed library has none to speak of unless it registers them with the C library."""
    try:
        with open(library, "rb") as file:
            return is_users(library) or b"__cxa_atexit" in file.read(_SYMBOLS_SIZE)
    except OSError:
        return True
