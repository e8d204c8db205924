"""Tells the user's modules and native libraries from others. Every pytest run imports this."""

from __future__ import annotations

import functools
import os
import sys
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


def suite_modules() -> list[ModuleType]:
    """In the order of their imports."""
    modules = (module for name, module in list(sys.modules.items()) if name != "__main__")
    return [module for module in modules if is_users(file_of(module) or "<none>")]


def native_libraries() -> list[str]:
    """Those in this process that are not the system's, Python's, torch's or ours."""
    names = {name for _, permissions, name in proc.memory_maps() if "x" in permissions}
    # By its file's name: as a rank ends, its module has been emptied with the suite's.
    ours = {name for name in names if os.path.basename(name).startswith("distparallel")}
    return sorted(name for name in names - ours if ".so" in name and _is_foreign(name))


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
