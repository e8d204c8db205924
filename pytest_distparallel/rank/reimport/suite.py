"""Tells a suite's own modules, which a worker may import again, from libraries."""

from __future__ import annotations

import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from pytest_distparallel.internals import of_modules

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


class Suite:
    """What is not installed, and is either a lone file or lies in or under a folder of tests."""

    def __init__(self, test_files: Sequence[str]) -> None:
        self._test_files = test_files
        folders = [sysconfig.get_path("stdlib"), site.getusersitepackages()]
        self._installed = [Path(folder) for folder in (*folders, *site.getsitepackages())]
        self._folders: dict[Path, bool] = {}

    def has(self, module: str) -> bool:
        """Also for one that has yet to load."""
        top, *rest = module.split(".")
        if top == "pytest_distparallel":
            return False
        if top in sys.modules:
            spec = of_modules.namespace_of(sys.modules[top]).get("__spec__")
        else:
            spec = PathFinder.find_spec(top)
        if spec is None:
            return False
        if spec.submodule_search_locations is None:
            return str(spec.origin).endswith(".py") and not self._is_installed(Path(spec.origin))
        for package in map(Path, spec.submodule_search_locations):
            inner = (package.joinpath(*rest[:depth]) for depth in range(len(rest) + 1))
            folders = (package.parent, *inner)
            if not self._is_installed(package) and any(map(self._holds_tests, folders)):
                return True
        return False

    def _is_installed(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._installed))

    def _holds_tests(self, folder: Path) -> bool:
        if folder not in self._folders:
            # A conftest.py at a project's root lies beside the library under test.
            is_root = any((folder / name).exists() for name in _PROJECT_FILES)
            patterns = [*self._test_files, *(() if is_root else ("conftest.py",))]
            names = (Path(pattern).name for pattern in patterns)
            self._folders[folder] = any(any(folder.glob(name)) for name in names)
        return self._folders[folder]
