"""Whose code a file is, by the folders that packages were really loaded from."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Literal

from pytest_distparallel.compat.originals import functools, os
from pytest_distparallel.compat.relied_on import PYTESTS_PACKAGE

# "runner" is where pytest hands over to a test or a fixture, and "harness" the rest of pytest and
# of this plugin. "helper" is the standard library, and code that a test calls on our side.
Owner = Literal["user", "library", "torch", "helper", "harness", "runner"]

# The user's code, and the libraries between that and torch.
TELLS_CALLS_APART = ("user", "library")

_OURS = __file__.rsplit(os.sep, 2)[0] + os.sep
_STANDARD_LIBRARY = os.__file__.rpartition(os.sep)[0] + os.sep
# The first that a file lies in counts.
_IN_OURS: dict[str, Owner] = {
    "suites/": "user",
    "parity/": "helper",
    "rank/serve.py": "runner",
    "rank/shutdown.py": "runner",
    "launch/new_interpreter.py": "runner",
    "": "harness",
}
_PACKAGES: dict[str, Owner] = {
    "pluggy": "runner",
    **dict.fromkeys((PYTESTS_PACKAGE, "pytest", "xdist", "execnet"), "harness"),
    # torch's functions are wrapped by its decorators.
    **dict.fromkeys(("torch", "functorch", "typing_extensions"), "torch"),
}
_TEST_FILE = re.compile(r"test_.*|.*_test\.py")
# Tests that torch ships, for others' backends to run.
_TORCHS_TESTS = "testing/_internal/distributed/"


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith("<"):
        return "harness" if file.startswith("<frozen") else "helper"
    if file.startswith(_OURS):
        return next(owner for part, owner in _IN_OURS.items() if file.startswith(_OURS + part))
    for name, owner in _PACKAGES.items():
        for home in _homes_of(name):
            if file.startswith(home):
                return "library" if file.startswith(home + _TORCHS_TESTS) else owner
    if any(file.startswith(folder + os.sep) and _has_installs(folder) for folder in _import_path()):
        name = file.rpartition(os.sep)[2]
        # Installed tests are the user's too.
        return "user" if _TEST_FILE.fullmatch(name) else "library"
    if file.startswith(_STANDARD_LIBRARY):
        return "harness" if file == f"{_STANDARD_LIBRARY}multiprocessing/process.py" else "helper"
    return "user"


def _homes_of(name: str) -> list[str]:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name == "torch" and name not in sys.modules:
        # A host reads its ranks' stacks, and need not have imported it.
        spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return []
    return [folder + os.sep for folder in spec.submodule_search_locations or ()] or [spec.origin]


def _import_path() -> Iterator[str]:
    return (entry.rstrip(os.sep) for entry in sys.path if isinstance(entry, str) and entry)


def _has_installs(folder: str) -> bool:
    return folder.rpartition(os.sep)[2] in ("site-packages", "dist-packages")
